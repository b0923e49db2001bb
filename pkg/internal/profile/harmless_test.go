package profile

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestHarmlessCalls(t *testing.T) {
	all := func(result uint32) [3]uint32 { return [3]uint32{result, result, result} }
	for i, name := range Names() {
		run := machine(must(Load(name)).rules)
		for _, tc := range []struct {
			number uint32
			args   []uint64
			want   [3]uint32 // under c-run, c-build and c-debug
		}{
			{unix.SYS_PRCTL, []uint64{unix.PR_SET_DUMPABLE, 0}, all(allowed)},
			{unix.SYS_PRCTL, []uint64{unix.PR_SET_DUMPABLE, 1}, all(killed)},
			{unix.SYS_PRCTL, []uint64{unix.PR_SET_DUMPABLE, 1 << 32}, all(killed)},
			{unix.SYS_PRCTL, []uint64{unix.PR_SET_TIMERSLACK, 1}, all(allowed)},
			{unix.SYS_PRCTL, []uint64{unix.PR_SET_MM}, all(killed)},
			{unix.SYS_SCHED_RR_GET_INTERVAL, nil, all(allowed)},
			{unix.SYS_SOCKETPAIR, []uint64{unix.AF_UNIX}, [3]uint32{fails(unix.EAFNOSUPPORT), allowed, allowed}},
			{unix.SYS_SETFSUID, nil, [3]uint32{fails(unix.EPERM), allowed, allowed}},
			{unix.SYS_IOCTL, []uint64{0, unix.FS_IOC_GETFLAGS}, all(fails(unix.ENOTTY))},
			{unix.SYS_IOCTL, []uint64{0, unix.FICLONERANGE}, all(fails(unix.EOPNOTSUPP))},
			{unix.SYS_IOCTL, []uint64{0, unix.TIOCLINUX}, all(killed)},
			{unix.SYS_CHROOT, nil, all(fails(unix.EPERM))},
		} {
			if got := run(auditArch, tc.number, tc.args...); got != tc.want[i] {
				t.Errorf("%s: call %d%#x gives %#x, want %#x", name, tc.number, tc.args, got, tc.want[i])
			}
		}
	}
}

// A file may be older than the harmless rule for a call that it decides.
func TestAMatchOverridesAHarmlessRule(t *testing.T) {
	for _, tc := range []struct {
		call, fail   string
		index        int
		value, other uint64
		want, others uint32
	}{
		{"ioprio_set", "", 0, 1, 2, allowed, killed},
		{"keyctl", "", 0, 0, 1, allowed, killed},
		{"ioctl", "", 1, unix.FS_IOC_GETFLAGS, unix.BLKGETSIZE64, allowed, fails(unix.ENOTTY)},
		{"prctl", "EPERM", 0, unix.PR_SET_DUMPABLE, unix.PR_SET_TIMERSLACK, fails(unix.EPERM), allowed},
		{"socketpair", "", 0, unix.AF_UNIX, unix.AF_INET, allowed, killed},
	} {
		text := fmt.Sprintf("extends='c-run'\n[[syscalls.match]]\ncall=%q\nargs=[{index=%d,values=[%d]}]\nfail=%q", tc.call, tc.index, tc.value, tc.fail)
		p, err := parse("p.toml", []byte(text))
		if err != nil {
			t.Errorf("%s: %v", tc.call, err)
			continue
		}
		for value, want := range map[uint64]uint32{tc.value: tc.want, tc.other: tc.others} {
			args := make([]uint64, 2)
			args[tc.index] = value
			if got := machine(p.rules)(auditArch, uint32(must(call(tc.call).number())), args...); got != want {
				t.Errorf("%s%#x gives %#x, want %#x", tc.call, args, got, want)
			}
		}
	}
}

// The built-in profiles of 0.2.0 made these fail, and left them to a file's match.
func TestAFileMayDecideCallsThatAreAllowedSince(t *testing.T) {
	for _, name := range []string{"process_vm_readv", "landlock_add_rule", "landlock_restrict_self"} {
		if _, err := extending(Debug, fmt.Sprintf("[[syscalls.match]]\ncall=%q\nargs=[{index=3,values=[0]}]", name)); err != nil {
			t.Error(err)
		}
	}
}

func TestNoLeakCheckStartsATracerThatWouldBeKilled(t *testing.T) {
	for _, tc := range []struct {
		base, text string
		want       uint32
	}{
		{Run, "[[syscalls.match]]\ncall='clone'\nargs=[{index=0,mask=0x7e020000,values=[0]}]", killed},
		{Build, "syscalls.allow=['clone']", killed},
		{Debug, "syscalls.deny=['ptrace']", killed},
		{Debug, "syscalls.fail.EPERM=['ptrace']", allowed},
		{Debug, "", allowed},
	} {
		run := machineOf(must(must(extending(tc.base, tc.text)).Confinement("")).Workload.Filter)
		tracer, child := run(auditArch, unix.SYS_CLONE, unix.CLONE_VM|unix.CLONE_UNTRACED), run(auditArch, unix.SYS_CLONE, uint64(unix.SIGCHLD))
		if tracer != tc.want || child != allowed {
			t.Errorf("%s with %q: a tracer gives %#x, and a child %#x", tc.base, tc.text, tracer, child)
		}
	}
}

func TestNoFileTurnsDumpingOn(t *testing.T) {
	for _, table := range []string{"syscalls", "harmless"} {
		for _, second := range []string{"", ",{index=1,values=[1]}", ",{index=1,mask=2,values=[0]}"} {
			text := "extends='c-debug'\n[[" + table + ".match]]\ncall='prctl'\nargs=[{index=0,values=[4]}" + second + "]"
			if _, err := parse("p.toml", []byte(text)); err == nil || !strings.Contains(err.Error(), "no profile may allow prctl(PR_SET_DUMPABLE)") {
				t.Errorf("%s: got %v", text, err)
			}
		}
	}
}

func TestPoliciesSayWhatASanitizerMayDo(t *testing.T) {
	for name, want := range map[string][2]bool{Run: {false, false}, Build: {false, true}, Debug: {true, true}} {
		c := must(must(Load(name)).Confinement(""))
		if got := [2]bool{c.Workload.MayTrace, c.Workload.MayFork}; got != want || c.StepDown.MayTrace || c.StepDown.MayFork {
			t.Errorf("%s: may trace and fork: %v", name, got)
		}
		if (c.Sanitize != nil) != (name == Debug) {
			t.Errorf("%s: the policy of --sanitize is %+v", name, c.Sanitize)
		}
	}
}

func TestSanitizeAddsOnlyWhatADebuggerNeeds(t *testing.T) {
	p := &Profile{builtin: Debug, rules: must(must(Load(Run)).rules.changedBy("sanitize.toml"))}
	if call, reason := p.forbiddenCall(); call != "" {
		t.Error(reason)
	}
	run := machine(p.rules)
	for _, tc := range []struct {
		number, want uint32
		first        uint64
	}{
		{unix.SYS_PTRACE, allowed, 0},
		{unix.SYS_CLONE, allowed, unix.CLONE_VM | unix.CLONE_UNTRACED},
		{unix.SYS_CLONE, killed, unix.CLONE_NEWUSER},
		{unix.SYS_PERSONALITY, fails(unix.EPERM), 0},
		{unix.SYS_SOCKET, killed, unix.AF_INET},
		{unix.SYS_CHOWN, killed, 0},
		{unix.SYS_SETREUID, killed, 1},
	} {
		if got := run(auditArch, tc.number, tc.first); got != tc.want {
			t.Errorf("call %d(%#x) gives %#x, want %#x", tc.number, tc.first, got, tc.want)
		}
	}
}
