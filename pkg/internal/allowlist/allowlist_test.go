package allowlist

import (
	"errors"
	"os"
	"os/exec"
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
	"another program":  {false, func() error { return unix.Exec("", nil, nil) }},
	"executable memory": {false, func() error {
		_, err := unix.Mmap(-1, 0, 1, unix.PROT_EXEC, unix.MAP_PRIVATE|unix.MAP_ANON)
		return err
	}},
	// The kernel refuses these flags.
	"another process": {false, func() error { _, _, errno := unix.RawSyscall(unix.SYS_CLONE, unix.CLONE_SIGHAND, 0, 0); return errno }},
}

const probeVariable, statusRefused = "ALLOWLIST_PROBE", 38

func TestMain(m *testing.M) {
	probe, isProbe := probes[os.Getenv(probeVariable)]
	if !isProbe {
		os.Exit(m.Run())
	}
	if err := (List{Calls: "uname", Families: []uint64{unix.AF_INET}, Ioctls: []uint64{unix.TIOCGWINSZ}}).Load(); err != nil {
		panic(err)
	}
	if errors.Is(probe.call(), unix.ENOSYS) {
		unix.Exit(statusRefused)
	}
	unix.Exit(0)
}

func TestOnlyWhatIsListedGoesThrough(t *testing.T) {
	for name, probe := range probes {
		cmd := exec.Command("/proc/self/exe")
		cmd.Env = append(os.Environ(), probeVariable+"="+name)
		output, _ := cmd.CombinedOutput() // The status says it all.
		want := statusRefused
		if probe.allowed {
			want = 0
		}
		if cmd.ProcessState.ExitCode() != want {
			t.Errorf("%s: %v, want status %d: %s", name, cmd.ProcessState, want, output)
		}
	}
}
