package oci

import (
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
)

func TestWouldMiss(t *testing.T) {
	const term = 1 << (unix.SIGTERM - 1)
	for _, c := range []struct {
		name, state, pids string
		blocked, caught   uint64
		signal            unix.Signal
		want              bool
	}{
		{"sh", "S", "90\t1", 0, 0, unix.SIGTERM, true},
		{"sh", "S", "90\t1", 0, term, unix.SIGTERM, false},
		{"sh", "S", "90\t1", term, 0, unix.SIGTERM, false},
		{"sh", "S", "90\t1", 0, term, unix.SIGUSR1, true},
		{"sh", "S", "90\t1", 0, 0, unix.SIGKILL, false},
		{"sh", "S", "90\t1", 0, 0, 0, false},
		{"sh", "S", "91\t11", 0, 0, unix.SIGTERM, false},
		{"sh", "R", "90\t1", 0, term, unix.SIGTERM, true},
		{"runc:[2:INIT]", "S", "90\t1", 0, term, unix.SIGTERM, true},
	} {
		status := fmt.Sprintf("Name:\t%s\nState:\t%s\nNSpid:\t%s\nSigBlk:\t%016x\nSigCgt:\t%016x\n", c.name, c.state, c.pids, c.blocked, c.caught)
		if got := wouldMiss(proc.ParseStatus(status), c.signal); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
