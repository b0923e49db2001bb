package oci

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
)

// startUpGrace is how long after its start a first process may still be on
// the way to its signal handlers. A guest's cold caches stretch the few
// milliseconds that this takes on the host.
const startUpGrace = 5 * time.Second

// initName is what libcontainer calls a process until it runs its program.
const initName = "runc:[2:INIT]"

// Signal sends a signal, unless the process has already ended.
//
// The kernel drops a signal that PID 1 has no handler for, so a stop that came
// right after the start would be lost. Such a signal waits until the program
// has a handler and has come to rest.
func (p *Process) Signal(signal unix.Signal) {
	if !p.tooEarlyFor(signal) {
		_ = p.inner.Signal(signal)
		return
	}
	go func() {
		for p.tooEarlyFor(signal) {
			time.Sleep(20 * time.Millisecond) // No event tells of a new handler.
		}
		_ = p.inner.Signal(signal)
	}()
}

func (p *Process) tooEarlyFor(signal unix.Signal) bool {
	started := p.container.started.Load()
	if !p.inner.Init || started == nil || time.Since(*started) > startUpGrace {
		return false
	}
	return wouldMiss(proc.StatusOf(p.PID), signal)
}

// wouldMiss tells from the status file of a process that has just been started
// whether it is not yet ready for a signal.
func wouldMiss(status proc.Status, signal unix.Signal) bool {
	if signal < 1 || signal == unix.SIGKILL || signal == unix.SIGSTOP || signal == unix.SIGCONT {
		return false
	}
	last := func(key string) string { return strings.Join(status[key][max(0, len(status[key])-1):], "") }
	blocked, _ := strconv.ParseUint(last("SigBlk"), 16, 64) // The kernel wrote both.
	caught, _ := strconv.ParseUint(last("SigCgt"), 16, 64)
	isBusy := slices.Contains(status["State"], "R") || slices.Contains(status["State"], "D")
	return last("NSpid") == "1" && (last("Name") == initName || isBusy || (blocked|caught)>>(signal-1)&1 == 0)
}
