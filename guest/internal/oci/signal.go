package oci

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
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
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID))
	return err == nil && wouldMiss(string(status), signal)
}

// wouldMiss tells from the status file of a process that has just been started
// whether it is not yet ready for a signal.
func wouldMiss(status string, signal unix.Signal) bool {
	if signal < 1 || signal == unix.SIGKILL || signal == unix.SIGSTOP || signal == unix.SIGCONT {
		return false
	}
	var isInit, isLibcontainer, isBusy bool
	var expected uint64
	for line := range strings.Lines(status) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), ":\t"); key {
		case "Name":
			isLibcontainer = value == initName
		case "State":
			isBusy = strings.HasPrefix(value, "R") || strings.HasPrefix(value, "D")
		case "NSpid":
			isInit = strings.HasSuffix(value, "\t1")
		case "SigBlk", "SigCgt":
			mask, _ := strconv.ParseUint(value, 16, 64) // The kernel wrote it.
			expected |= mask
		}
	}
	return isInit && (isLibcontainer || isBusy || expected>>(signal-1)&1 == 0)
}
