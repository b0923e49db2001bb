package protocol

import (
	"cmp"
	"slices"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// ConfinementDir is where a confined container finds its launcher.
const ConfinementDir = "/.csbx"

// Confinement is the part of a profile that an OCI spec cannot express. The
// host compiles it, so the guest has only to load it.
type Confinement struct {
	// Profile is the profile's name.
	Profile string `json:"profile"`
	// WallClock is how long the container may run. Zero is no limit.
	WallClock time.Duration `json:"wallClock,omitempty"`
	// CPUTime is each process's limit, if that has a fraction of a second, which
	// the rlimits round up.
	CPUTime time.Duration `json:"cpuTime,omitempty"`
	// NoWaiter says that Workload denies calls with which /.csbx/run would stay
	// behind as its program's parent.
	NoWaiter bool `json:"noWaiter,omitempty"`
	// DiskBytesPerSecond and DiskIOPS limit the use of the scratch disk.
	DiskBytesPerSecond int64 `json:"diskBytesPerSecond,omitempty"`
	DiskIOPS           int64 `json:"diskIOPS,omitempty"`
	// ShellStatus leaves a command that cannot be run to the launcher, which
	// exits with 126 or 127. Without it, creation fails.
	ShellStatus bool `json:"shellStatus,omitempty"`
	// Init binds the container's init, Workload its command and every exec,
	// and StepDown a program that is started through /.csbx/run.
	Init     Policy `json:"init"`
	Workload Policy `json:"workload"`
	StepDown Policy `json:"stepDown"`
	// Sanitize takes the place of StepDown for /.csbx/run --sanitize, if Workload
	// may trace.
	Sanitize *Policy `json:"sanitize,omitempty"`
	// FixedAddresses turns address randomisation off, for the whole guest.
	FixedAddresses bool `json:"fixedAddresses,omitempty"`
}

// FitTo leaves out what the agent of an older sandbox can do without, and refuses
// what it would have to enforce. It does nothing to nil.
func (c *Confinement) FitTo(agent Revision) error {
	if c == nil || agent > FirstRevision {
		return nil
	}
	if c.Sanitize = nil; c.FixedAddresses {
		return errLacks("kernel.aslr")
	}
	return nil
}

// ProcessCPUTime returns each process's limit, or zero for none.
func (c *Confinement) ProcessCPUTime() time.Duration {
	for _, limit := range c.Workload.Rlimits {
		if limit.Resource == syscall.RLIMIT_CPU {
			return cmp.Or(c.CPUTime, time.Duration(limit.Soft)*time.Second)
		}
	}
	return 0
}

// Policy is what the launcher imposes on a process.
type Policy struct {
	// Filter is a seccomp program, as the kernel's struct sock_filter.
	Filter []byte `json:"filter"`
	// Rlimits are ceilings: a process keeps a lower limit that it already has.
	Rlimits []Rlimit `json:"rlimits,omitempty"`
	// MayTrace and MayFork say what Filter allows, so that sanitizers can be told
	// not to try the rest. Nothing is enforced by them.
	MayTrace bool `json:"mayTrace,omitempty"`
	MayFork  bool `json:"mayFork,omitempty"`
}

// Rlimit is a limit on the resource that the kernel knows by that number.
type Rlimit struct {
	Resource uint32 `json:"resource"`
	Soft     uint64 `json:"soft"`
	Hard     uint64 `json:"hard"`
}

// confinedCapabilities let root own files and change identity, as an install
// step does. None of them reaches a device, a mount, a limit or another
// process's memory.
var confinedCapabilities = []string{
	"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL",
	"CAP_NET_BIND_SERVICE", "CAP_SETGID", "CAP_SETUID",
}

// ConfineProcess takes from a process the privileges that would let it undo a
// profile. It is for the first process and for every exec, which brings
// privileges of its own.
func ConfineProcess(p *specs.Process) {
	p.NoNewPrivileges = true
	if caps := p.Capabilities; caps != nil {
		p.Capabilities = &specs.LinuxCapabilities{
			Bounding:  confined(caps.Bounding),
			Effective: confined(caps.Effective),
			Permitted: confined(caps.Permitted),
		}
	}
	// The OOM killer never picks a process at -1000, and a real-time process
	// is outside cpu.max.
	if p.OOMScoreAdj != nil {
		p.OOMScoreAdj = new(max(*p.OOMScoreAdj, -999))
	}
	if s := p.Scheduler; s != nil && s.Policy != specs.SchedOther && s.Policy != specs.SchedBatch && s.Policy != specs.SchedIdle {
		p.Scheduler = nil
	}
	p.Rlimits = slices.DeleteFunc(slices.Clone(p.Rlimits), func(limit specs.POSIXRlimit) bool {
		return limit.Type == "RLIMIT_RTPRIO"
	})
}

func confined(capabilities []string) []string {
	return slices.DeleteFunc(slices.Clone(capabilities), func(name string) bool {
		return !slices.Contains(confinedCapabilities, name)
	})
}
