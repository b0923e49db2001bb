package profile

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	allowed = unix.SECCOMP_RET_ALLOW
	killed  = unix.SECCOMP_RET_KILL_PROCESS
)

func fails(errno unix.Errno) uint32 { return unix.SECCOMP_RET_ERRNO | uint32(errno) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// machine returns a function that runs a compiled filter on a call.
func machine(r rules) func(arch, number uint32, args ...uint64) uint32 {
	return machineOf(must(r.compile()))
}

func machineOf(program []byte) func(arch, number uint32, args ...uint64) uint32 {
	raw := make([]bpf.RawInstruction, len(program)/unix.SizeofSockFilter)
	must(binary.Decode(program, binary.NativeEndian, raw))
	instructions, _ := bpf.Disassemble(raw)
	vm := must(bpf.NewVM(instructions))
	return func(arch, number uint32, args ...uint64) uint32 {
		// The VM loads big-endian words.
		data := make([]byte, 64)
		binary.BigEndian.PutUint32(data, number)
		binary.BigEndian.PutUint32(data[4:], arch)
		for i, arg := range args {
			binary.BigEndian.PutUint64(data[16+8*i:], bits.RotateLeft64(arg, 32))
		}
		return uint32(must(vm.Run(data)))
	}
}

func TestFilters(t *testing.T) {
	const thread = unix.CLONE_VM | unix.CLONE_SIGHAND | unix.CLONE_THREAD
	all := func(result uint32) [3]uint32 { return [3]uint32{result, result, result} }
	for i, name := range Names() {
		run := machine(must(Load(name)).rules)
		for _, tc := range []struct {
			number uint32
			args   []uint64
			want   [3]uint32 // under c-run, c-build and c-debug
		}{
			{unix.SYS_READ, nil, all(allowed)},
			{unix.SYS_MOUNT, nil, all(killed)},
			{unix.SYS_PTRACE, nil, [3]uint32{killed, killed, allowed}},
			{unix.SYS_PERSONALITY, nil, [3]uint32{killed, killed, fails(unix.EPERM)}},
			{unix.SYS_CLONE, []uint64{uint64(unix.SIGCHLD)}, [3]uint32{killed, allowed, allowed}},
			{unix.SYS_CLONE, []uint64{thread}, all(allowed)},
			{unix.SYS_CLONE, []uint64{thread | unix.CLONE_NEWUSER}, all(killed)},
			{unix.SYS_CLONE, []uint64{unix.CLONE_VM | unix.CLONE_UNTRACED}, [3]uint32{killed, killed, allowed}},
			{unix.SYS_CLONE, []uint64{unix.CLONE_UNTRACED | unix.CLONE_NEWUSER}, all(killed)},
			{unix.SYS_PRCTL, []uint64{unix.PR_SET_PTRACER}, all(allowed)},
			{unix.SYS_PROCESS_VM_READV, nil, [3]uint32{fails(unix.EPERM), fails(unix.EPERM), allowed}},
			{unix.SYS_CLONE3, nil, all(fails(unix.ENOSYS))},
			{unix.SYS_PRCTL, []uint64{1<<32 | unix.PR_SET_DUMPABLE}, all(killed)},
			{unix.SYS_SOCKET, []uint64{unix.AF_INET6, unix.SOCK_STREAM | unix.SOCK_CLOEXEC}, [3]uint32{killed, allowed, allowed}},
			{unix.SYS_SOCKET, []uint64{unix.AF_INET, unix.SOCK_PACKET}, all(killed)},
			{unix.SYS_SOCKET, []uint64{unix.AF_NETLINK}, all(fails(unix.EAFNOSUPPORT))},
			{unix.SYS_IOCTL, []uint64{0, unix.TIOCSTI}, all(killed)},
			{unix.SYS_SECCOMP, []uint64{unix.SECCOMP_SET_MODE_FILTER}, all(allowed)},
			{unix.SYS_SECCOMP, []uint64{unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER}, all(killed)},
			{unix.SYS_MSEAL, nil, all(fails(unix.ENOSYS))},
			{firstForeignCall | unix.SYS_GETPID, nil, all(killed)},
		} {
			if got := run(auditArch, tc.number, tc.args...); got != tc.want[i] {
				t.Errorf("%s: call %d%#x gives %#x, want %#x", name, tc.number, tc.args, got, tc.want[i])
			}
		}
		for _, number := range []uint32{20, unix.SYS_MSEAL} {
			if got := run(unix.AUDIT_ARCH_I386, number); got != killed {
				t.Errorf("%s: i386 call %d gives %#x", name, number, got)
			}
		}
	}
}

func TestListedNewCallsEscapeThePrologue(t *testing.T) {
	run := machine(must(parse("p.toml", []byte("extends='c-run'\nsyscalls.allow=['futex_wake']\nsyscalls.deny=['futex_wait']"))).rules)
	for number, want := range map[uint32]uint32{unix.SYS_FUTEX_WAKE: allowed, unix.SYS_FUTEX_WAIT: killed, unix.SYS_FUTEX_REQUEUE: fails(unix.ENOSYS)} {
		if got := run(auditArch, number); got != want {
			t.Errorf("call %d gives %#x, want %#x", number, got, want)
		}
	}
}

func TestBuiltinProfilesWidenInOrder(t *testing.T) {
	names := Names()
	for i, name := range names {
		p := must(Load(name))
		if call, reason := p.forbiddenCall(); call != "" {
			t.Errorf("%s: %s", name, reason)
		}
		wider := must(Load(names[min(i+1, len(names)-1)]))
		both := p.within(wider)
		if both.limits != p.limits || both.Disk != p.Disk {
			t.Errorf("%s has a limit above %s's", name, wider.Name)
		}
		for c, rules := range p.rules {
			for _, r := range rules {
				if !slices.Contains(both.rules[c], r) {
					t.Errorf("%s has a rule for %s that %s lacks", name, c, wider.Name)
				}
			}
		}
	}
}

func TestSelect(t *testing.T) {
	own := filepath.Join(t.TempDir(), "own.toml")
	if err := os.WriteFile(own, []byte("extends='c-build'\nlimits={memory='64m',wall_clock=9}\nsyscalls.deny=['mkdir']"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, tc := range []struct{ pinned, annotation, want string }{
		{"", "", "none"},
		{"", Debug, Debug},
		{Build, "", Build},
		{Debug, Run, Run},
		{own, Build, "own.toml"},
		{Build, Debug, "annotation io.csbx.profile: c-debug would widen the operator's profile c-build"},
		{own, Debug, "annotation io.csbx.profile: c-debug would widen the operator's profile own.toml"},
		{"", own, "annotation io.csbx.profile: unknown profile"},
		{"c-biuld", Run, `unknown profile "c-biuld"; the nearest built-in one is "c-build"`},
		{"missing.toml", "", "read the profile: open missing.toml"},
	} {
		got := "none"
		if p, err := Select(tc.pinned, tc.annotation); err != nil {
			got = err.Error()
		} else if p != nil {
			got = p.Name
		}
		if !strings.HasPrefix(got, tc.want) {
			t.Errorf("%q, %q: got %s, want %s", tc.pinned, tc.annotation, got, tc.want)
		}
	}

	p := must(Select(own, Run))
	run := machine(p.rules)
	if p.limits.memory != 64<<20 || p.limits.wallClock != 9*time.Second || p.limits.pids != 64 {
		t.Errorf("the annotation lifted a limit of the file: %+v", p.limits)
	}
	if run(auditArch, unix.SYS_MKDIR) != killed || run(auditArch, unix.SYS_FORK) != killed || run(auditArch, unix.SYS_READ) != allowed {
		t.Error("the filter is not that of both profiles")
	}
}

var badFiles = map[string]string{
	"":                                      `p.toml:1:1: a profile file extends a built-in one`,
	"\nextends = 'c-rnu'":                   `p.toml:2:1: unknown profile "c-rnu"; the nearest built-in one is "c-run"`,
	"+[limits]\npid = 4":                    `p.toml:3:1: unknown key "limits.pid"; the nearest valid key is "limits.pids"`,
	"+[limits]\nmemory = 512":               `p.toml:3:1: memory must be at least "8MiB"`,
	"+[limits]\nmemory = 'lots'":            `p.toml:3:10: "lots" is not a size`,
	"+[limits]\ncpus = nan":                 `p.toml:3:1: cpus must be`,
	"+[limits]\nwall_clock = 0":             `p.toml:3:1: wall_clock must be above zero`,
	"+[syscalls]\ndeny = ['read', 'mkdri']": `p.toml:3:17: unknown system call "mkdri"; the nearest is "mkdir"`,
	"+network.allow = ['http://a.test']":    `p.toml:2:18: `,
	"+syscalls.allow = ['socketcall']":      `p.toml:2:19: unknown system call "socketcall"`,
	"+syscalls.allow = ['ptrace']":          `p.toml:2:20: only a debugger may have ptrace`,
	"+syscalls.allow = ['init_module']":     `p.toml:2:20: no profile may allow init_module`,
	"+syscalls.allow = ['prctl']":           `p.toml:2:20: no profile may allow prctl(PR_SET_DUMPABLE)`,
	"+syscalls.fail.EPREM = ['read']":       `p.toml:2:15: unknown error "EPREM"; the nearest is "EPERM"`,

	"+[syscalls]\nallow = ['tee']\ndeny = ['tee']":                               `p.toml:4:10: tee is under both deny and allow`,
	"+[[syscalls.match]]\ncall='socket'\nargs=[{index=1,values=[3]}]":            `p.toml:3:7: another rule already decides socket`,
	"+[[syscalls.match]]\ncall='socket'\nargs=[{index=0,values=[17]}]":           `p.toml:3:7: no profile may allow socket(AF_PACKET)`,
	"+[[syscalls.match]]\ncall='kill'\nargs=[{index=1,values=[0]}]":              `p.toml:3:7: another rule already decides kill`,
	"+[[syscalls.match]]\ncall='bpf'\nargs=[{index=6,values=[0]}]":               `p.toml:3:7: argument 6 of bpf needs an index`,
	"+[[syscalls.match]]\ncall='bpf'\nargs=[{index=0,mask=1,values=[2]}]":        `p.toml:3:7: argument 0 of bpf needs a mask`,
	"+[[syscalls.match]]\ncall='bpf'\nargs=[{index=0,values=[1]}]\nfial='EPERM'": `p.toml:5:1: unknown key "syscalls.match.fial"; the nearest valid key is "syscalls.match.fail"`,
}

func badFile(text string) []byte {
	return []byte(strings.Replace(text, "+", "extends = 'c-build'\n", 1))
}

func TestBadFiles(t *testing.T) {
	for text, want := range badFiles {
		if _, err := parse("p.toml", badFile(text)); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q:\n got %v\nwant %s", text, err, want)
		}
	}
}

// FuzzParse checks that a file is refused in one line, or else compiles to a
// filter that keeps what no profile may allow.
func FuzzParse(f *testing.F) {
	for text := range badFiles {
		f.Add(badFile(text))
	}
	f.Add(must(Load(Run)).Text)
	f.Add(must(Load(Debug)).Text)
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := parse("p.toml", data)
		if err != nil {
			if message := err.Error(); !strings.HasPrefix(message, "p.toml:") || strings.Contains(message, "\n") {
				t.Fatalf("unclear refusal: %q", message)
			}
			return
		}
		if _, err := p.Confinement(""); err != nil {
			t.Skipf("refused when compiled: %v", err)
		}
		run := machine(p.rules)
		if run(auditArch, unix.SYS_INIT_MODULE) == allowed || run(auditArch, unix.SYS_SOCKET, unix.AF_PACKET, unix.SOCK_RAW) == allowed {
			t.Fatal("the file allows a forbidden call")
		}
	})
}

func bareSpec() *specs.Spec {
	return &specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: specs.PIDNamespace}}}}
}

func TestApplyTakesTheStricterLimit(t *testing.T) {
	for want, resources := range map[string]*specs.LinuxResources{
		"1024MiB 200000/100000 256": nil,
		"128MiB 100000/50000 5": {
			Memory: &specs.LinuxMemory{Limit: new(int64(128 << 20)), Swap: new(int64(-1))},
			CPU:    &specs.LinuxCPU{Quota: new(int64(400000)), Period: new(uint64(50000))},
			Pids:   &specs.LinuxPids{Limit: new(int64(5))},
		},
		"1024MiB 5000/10000 256": {
			Pids:    &specs.LinuxPids{Limit: new(int64(-1))},
			Unified: map[string]string{"memory.max": "max", "memory.swap.max": "1G", "cpu.max": "5000 10000"},
		},
	} {
		spec := bareSpec()
		spec.Linux.Resources = resources
		narrow(t, Build, spec)
		r := spec.Linux.Resources
		got := fmt.Sprintf("%dMiB %d/%d %d", *r.Memory.Limit>>20, *r.CPU.Quota, *r.CPU.Period, *r.Pids.Limit)
		if got != want || *r.Memory.Swap != *r.Memory.Limit || len(r.Unified) != 0 {
			t.Errorf("got %s with swap %d and %v, want %s", got, *r.Memory.Swap, r.Unified, want)
		}
	}
}

func TestApplyUndoesPrivileged(t *testing.T) {
	spec := bareSpec()
	caps := []string{"CAP_CHOWN", "CAP_MKNOD", "CAP_SYS_ADMIN", "CAP_SYS_PTRACE", "CAP_SYS_RESOURCE"}
	spec.Process.Capabilities = &specs.LinuxCapabilities{Bounding: caps, Permitted: caps, Effective: caps, Ambient: caps}
	spec.Mounts = []specs.Mount{{Destination: "/sys/fs/cgroup", Type: "cgroup", Options: []string{"rw"}}}
	spec.Linux.Resources = &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}}
	narrow(t, Debug, spec)
	want := &specs.LinuxCapabilities{Bounding: caps[:1], Permitted: caps[:1], Effective: caps[:1]}
	if !reflect.DeepEqual(spec.Process.Capabilities, want) || !spec.Process.NoNewPrivileges {
		t.Errorf("process keeps %+v", spec.Process.Capabilities)
	}
	if !slices.Equal(spec.Mounts[0].Options, []string{"ro"}) || spec.Linux.Resources.Devices[0].Allow || !slices.Contains(spec.Linux.ReadonlyPaths, "/proc/sys") {
		t.Errorf("spec keeps %+v and %+v", spec.Mounts, spec.Linux)
	}
}

func TestApplyRefuses(t *testing.T) {
	for want, change := range map[string]func(*specs.Spec){
		"startContainer hook": func(s *specs.Spec) { s.Hooks = &specs.Hooks{StartContainer: []specs.Hook{{}}} },
		"pid namespace":       func(s *specs.Spec) { s.Linux.Namespaces = nil },
		"would cover /.csbx":  func(s *specs.Spec) { s.Mounts = []specs.Mount{{Destination: "x/../.csbx/run", Type: "bind"}} },
		"proc mount at /p":    func(s *specs.Spec) { s.Mounts = []specs.Mount{{Destination: "/p", Type: "proc"}} },
		"pids limit of 1": func(s *specs.Spec) {
			s.Linux.Resources = &specs.LinuxResources{Unified: map[string]string{"pids.max": "1"}}
		},
	} {
		spec := bareSpec()
		change(spec)
		if err := must(Load(Build)).Narrow(spec); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func narrow(t *testing.T, name string, spec *specs.Spec) {
	t.Helper()
	if err := must(Load(name)).Narrow(spec); err != nil {
		t.Fatal(err)
	}
}
