// Package hostproc names processes of the host in a way that can be saved, and
// keeps those of csbx small.
package hostproc

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/runc/libcontainer/system"
	"golang.org/x/sys/unix"
)

// Process identifies a process even after its pid has been used again.
type Process struct {
	PID       int    `json:"pid"`
	StartTime uint64 `json:"startTime"`
	Boot      string `json:"boot"`
}

// BootID is different for each boot of the host.
var BootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without /proc, Identify fails.
	return strings.TrimSpace(string(id))
})

// Identify returns the process that has a pid now.
func Identify(pid int) (Process, error) {
	stat, err := system.Stat(pid)
	return Process{PID: pid, StartTime: stat.StartTime, Boot: BootID()}, err
}

// RunsAs tells whether a process has this real uid.
func RunsAs(pid, user int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // It is empty for one that has ended.
	return strings.Contains(string(status), fmt.Sprintf("\nUid:\t%d\t", user))
}

// open returns a pidfd, or nil if the process is gone.
func (p Process) open() *os.File {
	if p.PID <= 0 {
		return nil
	}
	fd, err := unix.PidfdOpen(p.PID, 0)
	if err != nil {
		return nil
	}
	if now, err := Identify(p.PID); err != nil || now != p {
		unix.Close(fd)
		return nil
	}
	return os.NewFile(uintptr(fd), "pidfd")
}

// Alive tells whether the process has yet to end.
func (p Process) Alive() bool { return !p.AwaitExit(0) }

// AwaitExit tells whether all of the process's threads ended in time. For a
// monitor, that is after all of its helpers have.
func (p Process) AwaitExit(patience time.Duration) bool {
	pidfd := p.open()
	if pidfd == nil {
		return true
	}
	defer pidfd.Close()
	for deadline := time.Now().Add(patience); ; {
		watched := []unix.PollFd{{Fd: int32(pidfd.Fd()), Events: unix.POLLIN}}
		n, err := unix.Poll(watched, int(max(0, time.Until(deadline).Milliseconds())))
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// Kill ends the process, and waits for that.
func (p Process) Kill() error {
	const patience = time.Minute
	if pidfd := p.open(); pidfd != nil {
		// If this fails, the wait below says what matters.
		_ = unix.PidfdSendSignal(int(pidfd.Fd()), unix.SIGKILL, nil, 0)
		pidfd.Close()
	}
	if !p.AwaitExit(patience) {
		return fmt.Errorf("process %d is still there %v after SIGKILL; it may wait for a file system that hangs", p.PID, patience)
	}
	return nil
}
