package network

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/thread"
)

// errInUse says that another sandbox has the network namespace.
var errInUse = errors.New("another sandbox uses this network namespace, and two VMs cannot share one; " +
	"connect the containers with a network, or put them in one pod")

// claim takes the caller's network namespace for as long as the file is open.
// An abstract socket's name belongs to the namespace, and ends with its holder.
func claim() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("claim the network namespace: %w", err)
	}
	lock := os.NewFile(uintptr(fd), "network claim")
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: "@csbx/network"}); err != nil {
		_ = lock.Close()
		if errors.Is(err, unix.EADDRINUSE) {
			return nil, errInUse
		}
		return nil, fmt.Errorf("claim the network namespace: %w", err)
	}
	return lock, nil
}

// errNoNamespace says that a path does not lead to a network namespace.
var errNoNamespace = errors.New("it is not a network namespace")

// Enter runs an action, and the processes that it starts, in the namespace at
// path. With an empty path they stay in the caller's.
func Enter(path string, action func() error) error {
	if path == "" {
		return action()
	}
	namespace, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("open the network namespace: %w", err)
	}
	defer namespace.Close()
	return thread.Dispose(func() error {
		err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
		if errors.Is(err, unix.EINVAL) {
			err = errNoNamespace
		}
		if err != nil {
			return fmt.Errorf("join %s: %w", path, err)
		}
		return action()
	})
}

// Cleanup removes the devices of a sandbox whose monitor has ended, which are all
// that can outlive one. It does nothing if the namespace is gone, or another
// sandbox has it by now.
func Cleanup(namespacePath string) error {
	err := Enter(namespacePath, func() error {
		lock, err := claim()
		if err != nil {
			return err
		}
		return errors.Join(removeOwnLinks(), lock.Close())
	})
	// An engine that has unmounted the namespace may have left the file under it.
	for _, nothingToDo := range []error{os.ErrNotExist, unix.ESRCH, errNoNamespace, errInUse} {
		if errors.Is(err, nothingToDo) {
			return nil
		}
	}
	return err
}
