package state

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// The files of a container's directory. That of a sandbox's first container also
// has the sandbox's, since the two end together.
const (
	containerFile = "state.json"
	// containerSpare and sandboxSpare are the records as of creation. They let a
	// container whose record is damaged still be removed whole.
	containerSpare = "created.json"
	logFile        = "monitor.log"
	// evictedFile tells the holder of a lock that the container is being deleted.
	evictedFile = "evicted"

	sandboxFile      = "sandbox.json"
	sandboxSpare     = "sandbox-created.json"
	sandboxLock      = "sandbox.lock"
	MonitorSocket    = "monitor.sock"
	FileServerSocket = "files.sock"

	// draftSuffix marks a record that is not whole yet.
	draftSuffix = ".draft"
)

// ErrDeleted is for a container that was deleted by force while this process worked on it.
var ErrDeleted = fmt.Errorf("%w: it has just been deleted", ErrNotExist)

// Dir is a container's open directory.
type Dir struct {
	Root Root
	id   string
	open *os.File
}

// Name is the directory's path, which a later container of the same id may have.
func (d *Dir) Name() string { return d.Root.path(d.id) }

// Path leads into the directory by way of its descriptor. So it is short enough
// for a socket, and never leads to a later container of the same id.
func (d *Dir) Path(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", d.open.Fd(), name)
}

// Removed tells whether someone has removed the directory since it was opened.
func (d *Dir) Removed() bool {
	opened, openedErr := d.open.Stat()
	named, namedErr := os.Stat(d.Name())
	return openedErr != nil || namedErr != nil || !os.SameFile(opened, named)
}

// Remove removes the directory, which frees the id. Of several callers, all but one
// get [ErrNotExist]. It never touches a later container of the same id.
func (d *Dir) Remove() error {
	for !d.Removed() {
		names, err := d.names()
		if err != nil {
			return err
		}
		// In this order, a removal that is cut off leaves a container that can
		// be deleted, or a directory that can be claimed.
		last := []string{containerSpare, containerFile, evictedFile}
		for _, name := range append(slices.DeleteFunc(names, func(name string) bool { return slices.Contains(last, name) }), last...) {
			if err := os.RemoveAll(d.Path(name)); err != nil {
				return err
			}
		}
		if d.Removed() {
			break
		}
		// An evicted holder of a lock may have written meanwhile.
		if err := os.Remove(d.Name()); !errors.Is(err, unix.ENOTEMPTY) && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return ErrNotExist
}

func (d *Dir) names() (names []string, err error) {
	files, err := os.ReadDir(d.Path("."))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotExist
	}
	for _, file := range files {
		names = append(names, file.Name())
	}
	return names, err
}

// OpenLog opens the log of a container that was given none.
func (d *Dir) OpenLog() (*os.File, error) {
	return os.OpenFile(d.Path(logFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// Evicted tells the holder of a lock whether the container has been seized or removed.
func (d *Dir) Evicted() bool {
	_, err := os.Lstat(d.Path(evictedFile))
	return err == nil || d.Removed()
}

// OnEviction calls cancel with [ErrDeleted] soon after [Dir.Evicted] comes to hold,
// until stop is called. That must be before the directory is closed.
func (d *Dir) OnEviction(cancel context.CancelCauseFunc) (stop func()) {
	const interval = 100 * time.Millisecond // Root has only 128 inotify instances.
	stopping := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() {
		for ticks := time.Tick(interval); !d.Evicted(); {
			select {
			case <-ticks:
			case <-stopping:
				return
			}
		}
		cancel(ErrDeleted)
	})
	return sync.OnceFunc(func() {
		close(stopping)
		watching.Wait()
	})
}
