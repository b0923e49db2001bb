package container

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/state"
)

// warden cleans up after a process that was killed.
var warden = helper.Register(helper.Warden, func(self *helper.Self, w ward) error {
	self.AwaitParentExit()
	if err := w.delete(); err != nil && !errors.Is(err, ErrNotExist) {
		return fmt.Errorf("%s: delete container %s: %w", helper.Warden.Name, w.ID, err)
	}
	return nil
})

// ward is the container that a warden is to delete.
type ward struct {
	Root, ID string
	Creator  hostproc.Process
}

// Tie deletes the container id, which this process goes on to create, if the
// process ends before it has called untie. That holds for SIGKILL too.
func (r *Runtime) Tie(id string) (untie func(), err error) {
	if err := state.CheckID(id); err != nil {
		return nil, err
	}
	w := ward{Root: string(r.root), ID: id}
	if w.Creator, err = hostproc.Identify(os.Getpid()); err != nil {
		return nil, err
	}
	process, err := warden.Start(helper.Options{Log: r.options.Log}, w, nil)
	if err != nil {
		return nil, err
	}
	return process.Kill, nil
}

// delete leaves a container of the same id that another process made.
func (w ward) delete() error {
	r, err := NewRuntime(Options{Root: w.Root})
	if err != nil {
		return err
	}
	entry, err := r.root.Open(w.ID)
	if err != nil {
		return err
	}
	defer entry.Close()
	if err := entry.Salvage(); err != nil {
		return err
	}
	if entry.Creator == (hostproc.Process{}) {
		// A living creator holds the lock until it has saved a record.
		if locked, err := entry.LockSoon(); !locked {
			return err
		}
		if err := entry.Salvage(); err != nil {
			return err
		}
	}
	if entry.Creator != (hostproc.Process{}) && entry.Creator != w.Creator {
		return nil
	}
	return r.container(entry).delete(context.Background(), true)
}
