package crash

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/unwind"
)

// Release lets the process end. If it has raised RLIMIT_CORE, it first gets the
// file that the kernel would have written, had the core not been piped.
func (d *Dump) Release() {
	defer d.core.Close()
	if d.limit < uint64(os.Getpagesize()) {
		return
	}
	if err := d.save(); err != nil {
		logrus.WithError(err).Debug("no core file is written")
	}
}

// save has a helper do the writing, so that the process's own cgroup pays.
func (d *Dump) save() error {
	file, err := d.createCore()
	if err != nil {
		return err
	}
	defer file.Close()
	core := io.LimitReader(io.MultiReader(&d.head, d.core), int64(min(d.limit, math.MaxInt64)))
	wait, err := startHelper(context.Background(), unwind.Copy, cgroup.Of(d.thread), core, file, nil)
	if err == nil {
		wait()
	}
	return err
}

// createCore makes the file in the process's working directory, as its user.
func (d *Dump) createCore() (*os.File, error) {
	const name = "core"
	// Its entry in /proc has the owner of a process that can dump.
	var owner unix.Stat_t
	if err := unix.Stat(d.file(""), &owner); err != nil {
		return nil, err
	}
	dir, err := unix.Open(d.file("cwd"), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(dir)

	var fd int
	done := make(chan error)
	go func() {
		// The thread stays locked, and so ends with the goroutine.
		runtime.LockOSThread()
		err := errors.Join(unix.Setfsgid(int(owner.Gid)), unix.Setfsuid(int(owner.Uid)), dropCapabilities())
		if err == nil {
			_ = unix.Unlinkat(dir, name, 0) // There may be none, and O_EXCL finds one that is left.
			fd, err = unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		}
		done <- err
	}()
	if err := <-done; err != nil {
		return nil, fmt.Errorf("create %s: %w", name, err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

// dropCapabilities is for the calling thread only.
func dropCapabilities() error {
	var none [2]unix.CapUserData
	return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
}
