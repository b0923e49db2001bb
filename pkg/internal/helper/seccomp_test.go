package helper

import (
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"
)

func socket(family int) error {
	_, err := unix.Socket(family, unix.SOCK_DGRAM, 0)
	return err
}

// Without a filter none of these fails with ENOSYS, and none does any harm.
var probes = map[string]struct {
	allowed bool
	call    func() error
}{
	"a listed call":    {true, func() error { return unix.Uname(new(unix.Utsname)) }},
	"a listed family":  {true, func() error { return socket(unix.AF_INET) }},
	"a listed request": {true, func() error { return unix.IoctlSetInt(-1, unix.TIOCGWINSZ, 0) }},
	"another call":     {false, func() error { return unix.Chdir("/") }},
	"another family":   {false, func() error { return socket(unix.AF_UNIX) }},
	"another request":  {false, func() error { return unix.IoctlSetInt(-1, unix.TIOCSTI, 0) }},
	"another user":     {false, func() error { _, _, errno := unix.RawSyscall(unix.SYS_SETUID, 0, 0, 0); return errno }},
	"another program":  {false, func() error { return unix.Exec("", nil, nil) }},
	"executable memory": {false, func() error {
		_, err := unix.Mmap(-1, 0, 1, unix.PROT_EXEC, unix.MAP_PRIVATE|unix.MAP_ANON)
		return err
	}},
	// The kernel refuses these flags.
	"another process": {false, func() error { _, _, errno := unix.RawSyscall(unix.SYS_CLONE, unix.CLONE_SIGHAND, 0, 0); return errno }},
}

type probeOrder struct {
	Name string
	List AllowList
}

var prober = Register(Policy{Name: "prober"}, func(_ *Self, order probeOrder) error {
	if err := errors.Join(unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0), order.List.Load()); err != nil {
		return err
	}
	if errors.Is(probes[order.Name].call(), unix.ENOSYS) {
		return Status(unix.ENOSYS)
	}
	return nil
})

func expectProbe(t *testing.T, name string, list AllowList, want string) {
	t.Helper()
	process, err := prober.Start(Options{}, probeOrder{name, list}, nil)
	check(t, err)
	defer process.Close()
	if err := process.Wait(); fmt.Sprint(process.Cmd.ProcessState) != want {
		t.Errorf("%s: got %v, want %s", name, err, want)
	}
}

func TestOnlyWhatIsListedGoesThrough(t *testing.T) {
	list := AllowList{Calls: "uname", Families: []uint64{unix.AF_INET}, Ioctls: []uint64{unix.TIOCGWINSZ}}
	for name, probe := range probes {
		expectProbe(t, name, list, map[bool]string{true: "exit status 0", false: "exit status 38"}[probe.allowed])
	}
}

func TestTheFileServerIsKilledForOtherCalls(t *testing.T) {
	for _, name := range []string{"another family", "another user", "another program", "executable memory", "another process"} {
		expectProbe(t, name, FileServer.Seccomp, "signal: bad system call")
	}
}
