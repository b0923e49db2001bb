package profile

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// Narrow narrows spec to the profile, in place. It refuses a spec that it cannot narrow.
func (p *Profile) Narrow(spec *specs.Spec) error {
	if err := p.narrow(spec); err != nil {
		return fmt.Errorf("profile %s: %w", p.Name, err)
	}
	return nil
}

// WallClock is how long a container may run. Zero is for ever.
func (p *Profile) WallClock() time.Duration {
	if p.limits.wallClock == unlimited {
		return 0
	}
	return p.limits.wallClock
}

// Confinement returns the part of the profile that a spec cannot express.
func (p *Profile) Confinement(cache Cache) (*protocol.Confinement, error) {
	stepDown, err := builtin(Run)
	if err != nil {
		return nil, err
	}
	c := &protocol.Confinement{
		Profile:            p.Name,
		WallClock:          p.WallClock(),
		DiskBytesPerSecond: p.Disk.BytesPerSecond,
		DiskIOPS:           p.Disk.IOPS,
		FixedAddresses:     p.FixedAddresses,
		Workload:           protocol.Policy{Rlimits: p.limits.rlimits()},
		StepDown:           protocol.Policy{Rlimits: stepDown.limits.rlimits()},
	}
	c.NoWaiter = !p.rules.allowsWaiter()
	if limit := p.limits.cpuTime; limit != unlimited && limit%time.Second != 0 {
		c.CPUTime = limit
	}
	policies := map[*protocol.Policy]rules{&c.Init: initRules, &c.Workload: p.rules.withoutDoomedTracer(), &c.StepDown: stepDown.rules}
	if p.rules.allows("ptrace", rule{}) {
		c.Sanitize = &protocol.Policy{Rlimits: c.StepDown.Rlimits}
		if policies[c.Sanitize], err = stepDown.rules.changedBy("sanitize.toml"); err != nil {
			return nil, err
		}
	}
	for policy, rules := range policies {
		policy.MayTrace, policy.MayFork = rules.allows("ptrace", rule{}), rules.allows("clone", firstArg(uint64(unix.SIGCHLD)))
		if policy.Filter, err = cache.compile(rules); err != nil {
			return nil, fmt.Errorf("profile %s: compile its filter: %w", p.Name, err)
		}
	}
	return c, nil
}

func (l limits) rlimits() []protocol.Rlimit {
	// The kernel checks RLIMIT_NPROC before pids.max, but counts only refusals
	// by the latter. One more lets the cgroup refuse, and the report say so.
	processes := uint64(l.pids + 1)
	all := []protocol.Rlimit{
		{Resource: unix.RLIMIT_NPROC, Soft: processes, Hard: processes},
		{Resource: unix.RLIMIT_NOFILE, Soft: uint64(l.openFiles), Hard: uint64(l.openFiles)},
	}
	if l.cpuTime != unlimited {
		// SIGXCPU comes only if the soft limit is below the hard one.
		seconds := uint64((l.cpuTime-1)/time.Second + 1)
		all = append(all, protocol.Rlimit{Resource: unix.RLIMIT_CPU, Soft: seconds, Hard: seconds + 1})
	}
	if l.addressSpace != unlimited {
		all = append(all, protocol.Rlimit{Resource: unix.RLIMIT_AS, Soft: uint64(l.addressSpace), Hard: uint64(l.addressSpace)})
	}
	return all
}

func (p *Profile) narrow(spec *specs.Spec) error {
	if spec.Process == nil || spec.Linux == nil {
		return errors.New("config.json needs both process and linux")
	}
	if spec.Hooks != nil && len(spec.Hooks.StartContainer) > 0 {
		return errors.New("a startContainer hook would run the image's code unfiltered; remove the hook")
	}
	has := func(kind specs.LinuxNamespaceType) bool {
		return slices.ContainsFunc(spec.Linux.Namespaces, func(n specs.LinuxNamespace) bool { return n.Type == kind })
	}
	if !has(specs.PIDNamespace) {
		return errors.New("the host's pid namespace (--pid host, hostPID) cannot be used in a VM; remove that option")
	}
	if !has(specs.CgroupNamespace) {
		// Or /sys/fs/cgroup would show the whole guest, and not these limits.
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.CgroupNamespace})
	}
	protocol.ConfineProcess(spec.Process)
	if err := p.narrowMounts(spec); err != nil {
		return err
	}
	narrowKernelFiles(spec.Linux)
	if spec.Linux.Resources == nil {
		spec.Linux.Resources = &specs.LinuxResources{}
	}
	// libcontainer adds /dev/null and its like. Without CAP_MKNOD and these
	// rules, neither a new node nor one in the image reaches the VM's disk.
	spec.Linux.Devices = nil
	spec.Linux.Resources.Devices = []specs.LinuxDeviceCgroup{{Allow: false, Access: "rwm"}}
	return p.limits.narrowResources(spec.Linux.Resources)
}

// narrowMounts leaves no file system through which root could change a limit
// or the kernel. Their files belong to root, so no capability is needed.
func (p *Profile) narrowMounts(spec *specs.Spec) error {
	for i := range spec.Mounts {
		m := &spec.Mounts[i]
		destination := path.Join("/", m.Destination)
		switch {
		case destination == "/" || strings.HasPrefix(destination+"/", protocol.ConfinementDir+"/"):
			return fmt.Errorf("a mount at %s would cover %s; mount it elsewhere", destination, protocol.ConfinementDir)
		case slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind") || m.Type == "bind":
		case m.Type == "tmpfs":
			// Its pages count towards the memory limit, whatever its size.
			if !slices.ContainsFunc(m.Options, func(o string) bool { return strings.HasPrefix(o, "size=") }) {
				m.Options = append(m.Options, fmt.Sprintf("size=%d", min(p.Disk.Bytes, p.limits.memory)))
			}
		case m.Type == "sysfs" || m.Type == "cgroup" || m.Type == "cgroup2":
			m.Options = append(slices.DeleteFunc(m.Options, func(o string) bool { return o == "rw" || o == "rrw" || o == "ro" }), "ro")
		case m.Type == "proc" && destination == "/proc", m.Type == "devpts", m.Type == "mqueue":
		default:
			return fmt.Errorf("the %s mount at %s cannot be confined; remove it", m.Type, destination)
		}
	}
	return nil
}

// narrowKernelFiles restores the protection of /proc that --privileged lifts.
// Through /proc/sys/kernel/core_pattern, root would start a program unfiltered.
func narrowKernelFiles(linux *specs.Linux) {
	linux.ReadonlyPaths = union(linux.ReadonlyPaths, "/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
	linux.MaskedPaths = union(linux.MaskedPaths, "/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware")
}

func union(list []string, more ...string) []string {
	for _, item := range more {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}
