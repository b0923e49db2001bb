package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/moby/sys/atomicwriter"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
)

// The files of a container's folder.
const (
	MonitorSocket    = "monitor.sock"
	FileServerSocket = "files.sock"
	logFile          = "monitor.log"
	stateFile        = "state.json"
	// spareFile is the state as of creation. It lets a container whose state
	// is damaged still be removed whole.
	spareFile = "created.json"
)

var errNewerState = errors.New("use the newer csbx that made it")

// Entry is a container's open folder, and its record as last read or changed.
type Entry struct {
	Record
	Root Root
	dir  *os.File
}

// Close releases the entry. The folder stays.
func (e *Entry) Close() { e.dir.Close() }

// Dir is the folder's name.
func (e *Entry) Dir() string { return e.dir.Name() }

// Path leads into the folder by way of its descriptor. So it is short enough
// for a socket, and never leads to a later container of the same id.
func (e *Entry) Path(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", e.dir.Fd(), name)
}

// Removed tells whether someone has removed the folder since it was opened.
func (e *Entry) Removed() bool { return !bundle.SameFile(e.Path("."), e.Dir()) }

// Remove removes the folder, which frees the id.
func (e *Entry) Remove() error { return os.RemoveAll(e.Dir()) }

// OpenLog opens the log of a container that was given none.
func (e *Entry) OpenLog() (*os.File, error) {
	return os.OpenFile(e.Path(logFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// Load reads the record.
func (e *Entry) Load() error { return e.load(stateFile) }

// Salvage is Load for a container that is to be removed, however damaged.
func (e *Entry) Salvage() error {
	if err := e.Load(); err == nil || errors.Is(err, errNewerState) {
		return err
	}
	_ = e.load(spareFile) // With neither file, nothing was made but the folder.
	return nil
}

func (e *Entry) load(name string) error {
	data, err := os.ReadFile(e.Path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return ErrNotExist
	}
	if err != nil {
		return err
	}
	var loaded Record
	err = json.Unmarshal(data, &loaded)
	if loaded.Format > Format {
		return fmt.Errorf("%w: container %s has state format %d, and this csbx reads up to %d", errNewerState, e.ID, loaded.Format, Format)
	}
	if err != nil || loaded.Format < 1 || loaded.ID != e.ID || loaded.Process == nil {
		return fmt.Errorf("the saved state of container %s is damaged; remove the container with `delete --force`", e.ID)
	}
	e.Record, e.Verdict = loaded, loaded.Profile != ""
	return nil
}

// Save replaces the saved record.
func (e *Entry) Save() error { return e.save(stateFile) }

// SaveFirst also keeps the copy that [Entry.Salvage] falls back on.
func (e *Entry) SaveFirst() error { return e.save(spareFile, stateFile) }

func (e *Entry) save(names ...string) error {
	data, err := json.Marshal(e.Record)
	for _, name := range names {
		if err == nil {
			err = atomicwriter.WriteFile(e.Path(name), data, 0o600)
		}
	}
	if err != nil {
		return fmt.Errorf("save the state of container %s: %w", e.ID, err)
	}
	return nil
}

// Lock keeps others from changing the container. Reading and signalling need no lock.
func (e *Entry) Lock() error {
	for {
		if err := unix.Flock(int(e.dir.Fd()), unix.LOCK_EX); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("flock", err)
		}
	}
}

// Unlock undoes Lock.
func (e *Entry) Unlock() {
	_ = unix.Flock(int(e.dir.Fd()), unix.LOCK_UN) // It fails only once closed, which unlocks too.
}

// Change runs an action on the current record under the lock, and saves the result.
func (e *Entry) Change(action func() error) error {
	if err := e.Lock(); err != nil {
		return err
	}
	defer e.Unlock()
	if err := e.Load(); err != nil {
		return err
	}
	// A full disk must show now, and not once the guest and the state disagree.
	if err := e.Save(); err != nil {
		return err
	}
	if err := action(); err != nil {
		return err
	}
	return e.Save()
}
