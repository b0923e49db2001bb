package container

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/runc/libcontainer/system"
	"golang.org/x/sys/unix"
)

// hostProcess identifies a process even after its pid has been used again.
type hostProcess struct {
	PID       int    `json:"pid"`
	StartTime uint64 `json:"startTime"`
	Boot      string `json:"boot"`
}

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without /proc, identify fails.
	return strings.TrimSpace(string(id))
})

func identify(pid int) (hostProcess, error) {
	stat, err := system.Stat(pid)
	return hostProcess{PID: pid, StartTime: stat.StartTime, Boot: bootID()}, err
}

// open returns a pidfd, or nil if the process is gone.
func (p hostProcess) open() *os.File {
	if p.PID <= 0 {
		return nil
	}
	fd, err := unix.PidfdOpen(p.PID, 0)
	if err != nil {
		return nil
	}
	if now, err := identify(p.PID); err != nil || now != p {
		unix.Close(fd)
		return nil
	}
	return os.NewFile(uintptr(fd), "pidfd")
}

func (p hostProcess) alive() bool { return !p.awaitExit(0) }

// awaitExit tells whether all of the process's threads ended in time. For a
// monitor, that is after all of its helpers have.
func (p hostProcess) awaitExit(patience time.Duration) bool {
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

// kill ends the process, and waits for that.
func (p hostProcess) kill() error {
	const patience = time.Minute
	if pidfd := p.open(); pidfd != nil {
		// If this fails, the wait below says what matters.
		_ = unix.PidfdSendSignal(int(pidfd.Fd()), unix.SIGKILL, nil, 0)
		pidfd.Close()
	}
	if !p.awaitExit(patience) {
		return fmt.Errorf("process %d is still there %v after SIGKILL; it may wait for a file system that hangs", p.PID, patience)
	}
	return nil
}

// inNetworkNamespace runs an action, and the processes that it starts, in the
// namespace at path. With an empty path they stay in the caller's.
func inNetworkNamespace(path string, action func() error) error {
	if path == "" {
		return action()
	}
	namespace, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("open the network namespace: %w", err)
	}
	defer namespace.Close()
	done := make(chan error, 1)
	go func() {
		// The thread stays locked, so that it ends with this goroutine.
		runtime.LockOSThread()
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			done <- fmt.Errorf("%s is not a network namespace that can be joined: %w", path, err)
			return
		}
		done <- action()
	}()
	return <-done
}

// The main thread cannot end, and /proc/self describes it. It must never be
// the one that joins a namespace.
func init() { runtime.LockOSThread() }
