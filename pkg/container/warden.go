package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/state"
)

// wardenName is the name of a helper that cleans up after a process that was killed.
const wardenName = "csbx-warden"

// ward is the container that a warden is to delete.
type ward struct {
	Root, ID string
	Creator  hostproc.Process
}

// Tie deletes the container id, which this process goes on to create, if the
// process ends before it has called untie. That holds for SIGKILL too.
func (r *Runtime) Tie(id string) (untie func(), err error) {
	if !helperReady.Load() {
		return nil, errNoHelper
	}
	if err := state.CheckID(id); err != nil {
		return nil, err
	}
	w := ward{Root: string(r.root), ID: id}
	if w.Creator, err = hostproc.Identify(os.Getpid()); err != nil {
		return nil, err
	}
	orders, err := json.Marshal(w)
	if err != nil {
		return nil, err
	}
	// In a session of its own, it outlives a signal to the whole process group.
	warden := &exec.Cmd{Path: "/proc/self/exe", Args: []string{wardenName, string(orders)}, Dir: "/", SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	if r.options.Log != nil {
		warden.Stderr = r.options.Log
	}
	if _, err = warden.StdinPipe(); err == nil {
		err = warden.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", wardenName, err)
	}
	return func() {
		_ = warden.Process.Kill()
		_ = warden.Wait() // It says that it was killed.
	}, nil
}

// runWarden does a warden's work and exits, if this process was started as one.
func runWarden() {
	if len(os.Args) != 2 || os.Args[0] != wardenName {
		return
	}
	// Only the creator has the other end, and writes nothing.
	_, _ = io.Copy(io.Discard, os.Stdin)
	var w ward
	err := json.Unmarshal([]byte(os.Args[1]), &w)
	if err == nil {
		err = w.delete()
	}
	if err != nil && !errors.Is(err, ErrNotExist) {
		fmt.Fprintf(os.Stderr, "%s: delete container %s: %v\n", wardenName, w.ID, err)
		os.Exit(1)
	}
	os.Exit(0)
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
