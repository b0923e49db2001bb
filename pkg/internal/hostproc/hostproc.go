// Package hostproc names processes of the host in a way that can be saved, and
// keeps those of csbx small.
package hostproc

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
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

var knownBoot atomic.Pointer[string]

// BootID is different for each boot of the host. It is empty when it cannot be
// read, and then [Identify] fails.
func BootID() string {
	id, _ := bootID()
	return id
}

// bootID does not remember a failure, which may be a passing want of descriptors.
func bootID() (string, error) {
	if known := knownBoot.Load(); known != nil {
		return *known, nil
	}
	content, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", err
	}
	id := strings.TrimSpace(string(content))
	knownBoot.Store(&id)
	return id, nil
}

// Identify returns the process that has a pid now.
func Identify(pid int) (Process, error) {
	boot, err := bootID()
	if err != nil {
		return Process{}, err
	}
	stat, err := system.Stat(pid)
	return Process{PID: pid, StartTime: stat.StartTime, Boot: boot}, err
}

// RunsAs tells whether a process has this real uid.
func RunsAs(pid, user int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // It is empty for one that has ended.
	return strings.Contains(string(status), fmt.Sprintf("\nUid:\t%d\t", user))
}

// open returns a pidfd, or nil if the process is known to be gone.
func (p Process) open() (*os.File, error) {
	if p.PID <= 0 {
		return nil, nil
	}
	fd, err := unix.PidfdOpen(p.PID, 0)
	switch {
	case errors.Is(err, unix.ESRCH):
		return nil, nil
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT):
		return nil, nil // Kernels differ in how they say that the number is a thread's by now.
	case err != nil:
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	pidfd := os.NewFile(uintptr(fd), "pidfd")
	now, err := Identify(p.PID)
	if err == nil && now == p {
		return pidfd, nil
	}
	defer pidfd.Close()
	if err != nil && errors.Is(unix.PidfdSendSignal(fd, 0, nil, 0), unix.ESRCH) {
		return nil, nil // It was reaped just now.
	}
	return nil, err
}

// Ended tells whether all of the process's threads end in time. For a monitor,
// that is after all of its helpers have.
func (p Process) Ended(patience time.Duration) (bool, error) {
	pidfd, err := p.open()
	if pidfd == nil {
		return err == nil, err
	}
	defer pidfd.Close()
	return awaitExit(pidfd, patience)
}

func awaitExit(pidfd *os.File, patience time.Duration) (bool, error) {
	for deadline := time.Now().Add(patience); ; {
		watched := []unix.PollFd{{Fd: int32(pidfd.Fd()), Events: unix.POLLIN}}
		n, err := unix.Poll(watched, int(max(0, time.Until(deadline).Milliseconds())))
		if !errors.Is(err, unix.EINTR) {
			return n > 0, os.NewSyscallError("poll", err)
		}
	}
}

// AwaitExit is [Process.Ended] for a caller that takes no answer for a no.
func (p Process) AwaitExit(patience time.Duration) bool {
	ended, _ := p.Ended(patience)
	return ended
}

// Alive is true unless the process is known to have ended.
func (p Process) Alive() bool { return !p.AwaitExit(0) }

// Kill ends the process, and waits for that.
func (p Process) Kill() error {
	if err := p.kill(); err != nil {
		return fmt.Errorf("kill process %d: %w", p.PID, err)
	}
	return nil
}

func (p Process) kill() error {
	const patience = time.Minute
	pidfd, err := p.open()
	if pidfd == nil {
		return err
	}
	defer pidfd.Close()
	if err := unix.PidfdSendSignal(int(pidfd.Fd()), unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return os.NewSyscallError("pidfd_send_signal", err)
	}
	if ended, err := awaitExit(pidfd, patience); ended || err != nil {
		return err
	}
	return fmt.Errorf("it is still there %v after SIGKILL; it may wait for a file system that hangs", patience)
}
