package hostproc

import (
	"errors"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"
)

// withDescriptors runs work with only so many descriptors left to open.
func withDescriptors(t *testing.T, free int, work func()) {
	var limit unix.Rlimit
	if err := errors.Join(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit), unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: limit.Max})); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Setrlimit(unix.RLIMIT_NOFILE, &limit) }()
	var taken []*os.File
	for file, err := os.Open(os.DevNull); err == nil; file, err = os.Open(os.DevNull) {
		defer file.Close()
		taken = append(taken, file)
	}
	for _, file := range taken[:free] {
		file.Close()
	}
	work()
}

func TestOnlyAProcessThatIsGoneCountsAsGone(t *testing.T) {
	child := exec.Command("sleep", "600")
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = child.Process.Kill() }()
	p, err := Identify(child.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	// With none, pidfd_open fails, and with one the look into /proc.
	for free := range 2 {
		withDescriptors(t, free, func() {
			knownBoot.Store(nil)
			if err := p.Kill(); !errors.Is(err, unix.EMFILE) || !p.Alive() {
				t.Errorf("with %d descriptors, Kill gave %v and Alive %v", free, err, p.Alive())
			}
		})
	}
	if BootID() != p.Boot || !p.Alive() {
		t.Error("a passing failure was remembered")
	}
	if earlier := (Process{PID: p.PID, StartTime: p.StartTime - 1, Boot: p.Boot}); earlier.Alive() {
		t.Error("an earlier process with its pid is alive")
	}
	if err := p.Kill(); err != nil || p.Alive() {
		t.Errorf("it lives after Kill: %v", err)
	}
	_ = child.Wait() // It says that it was killed.
	if err := p.Kill(); err != nil || p.Alive() {
		t.Errorf("it lives once it is reaped: %v", err)
	}
}
