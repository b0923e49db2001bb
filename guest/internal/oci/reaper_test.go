package oci

import (
	"errors"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// zombie returns a child that has ended.
func zombie(t *testing.T) int {
	t.Helper()
	pid, err := syscall.ForkExec("/bin/true", []string{"true"}, nil)
	if err == nil {
		err = unix.Waitid(unix.P_PID, pid, nil, unix.WEXITED|unix.WNOWAIT, nil)
	}
	if err != nil {
		t.Fatal(err)
	}
	return pid
}

func TestOnlyStraysAreReaped(t *testing.T) {
	r := reaper{awaited: map[int]bool{}}
	exists := func(pid int) bool { return unix.Kill(pid, 0) == nil }
	var stray int
	_, _ = r.launch(func() (int, error) {
		stray = zombie(t)
		return 0, errors.New("failed")
	})
	if exists(stray) {
		t.Error("a failed launch left its child")
	}

	awaited, _ := r.launch(func() (int, error) {
		pid := zombie(t)
		r.reap() // As for SIGCHLD.
		stray = zombie(t)
		return pid, nil
	})
	if _, err := unix.Wait4(awaited, nil, 0, nil); err != nil {
		t.Fatalf("an awaited child was taken: %v", err)
	}
	if r.forget(awaited); exists(stray) {
		t.Error("a stray behind an awaited child was left")
	}
}
