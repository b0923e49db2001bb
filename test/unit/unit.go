// Package unit holds what the unit tests of host and guest share.
package unit

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Check ends the test if a step of its set-up has failed.
func Check(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// Netns is an open network namespace.
type Netns struct{ *os.File }

// CurrentNetns returns the calling thread's.
func CurrentNetns() Netns {
	file, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		panic(err)
	}
	return Netns{file}
}

// NewNetns makes one whose loopback is up.
func NewNetns(t testing.TB) (made Netns) {
	t.Helper()
	CurrentNetns().Do(func() {
		Check(t, unix.Unshare(unix.CLONE_NEWNET))
		made = CurrentNetns()
	})
	made.IP(t, "link set lo up")
	return made
}

// Do runs work in the namespace, on the calling goroutine.
func (n Netns) Do(work func()) {
	enter := func(n Netns) {
		if err := unix.Setns(int(n.Fd()), unix.CLONE_NEWNET); err != nil {
			panic(err)
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home := CurrentNetns()
	defer home.Close()
	defer enter(home)
	enter(n)
	work()
}

// IP runs commands of ip(8) in the namespace, and returns what they print.
func (n Netns) IP(t testing.TB, commands ...string) string {
	t.Helper()
	cmd := exec.Command("ip", "-oneline", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n"))
	var output []byte
	var err error
	if n.Do(func() { output, err = cmd.CombinedOutput() }); err != nil {
		t.Errorf("ip %q: %v\n%s", commands, err, output)
	}
	return strings.Join(strings.Fields(string(output)), " ")
}
