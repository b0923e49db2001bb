package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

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
	// draftFile becomes one of those two when it is whole.
	draftFile = "state.draft"
	// evictedFile tells the holder of the lock that the container is being deleted.
	evictedFile = "evicted"
)

var errNewerState = errors.New("use the newer csbx that made it")

// Entry is a container's open folder, and its record as last read or changed.
type Entry struct {
	Record
	Root Root
	dir  *os.File
	// saved is the record as it was last read or written.
	saved []byte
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

// Remove removes the folder, which frees the id. Of several callers, all but one
// get [ErrNotExist]. It never touches a later container of the same id.
func (e *Entry) Remove() error {
	for !e.Removed() {
		names, err := e.names()
		if err != nil {
			return err
		}
		// In this order, a removal that is cut off leaves a container that can
		// be deleted, or a folder that can be claimed.
		last := []string{spareFile, stateFile, evictedFile}
		for _, name := range append(slices.DeleteFunc(names, func(name string) bool { return slices.Contains(last, name) }), last...) {
			if err := os.RemoveAll(e.Path(name)); err != nil {
				return err
			}
		}
		if e.Removed() {
			break
		}
		// An evicted holder of the lock may have written meanwhile.
		if err := os.Remove(e.Dir()); !errors.Is(err, unix.ENOTEMPTY) && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return ErrNotExist
}

func (e *Entry) names() (names []string, err error) {
	files, err := os.ReadDir(e.Path("."))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotExist
	}
	for _, file := range files {
		names = append(names, file.Name())
	}
	return names, err
}

// OpenLog opens the log of a container that was given none.
func (e *Entry) OpenLog() (*os.File, error) {
	return os.OpenFile(e.Path(logFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// Load reads the record.
func (e *Entry) Load() error { return e.load(stateFile) }

// Salvage is Load for a container that is to be removed, however damaged.
func (e *Entry) Salvage() error {
	for _, name := range []string{stateFile, spareFile} {
		if err := e.load(name); !isDamage(err) {
			return err
		}
	}
	return nil // With neither file, nothing was made but the folder.
}

// isDamage tells a record that is lost from one that only this process cannot read.
func isDamage(err error) bool {
	isErr := func(target error) bool { return errors.Is(err, target) }
	return err != nil && !slices.ContainsFunc([]error{errNewerState, unix.EMFILE, unix.ENFILE, unix.ENOMEM}, isErr)
}

func (e *Entry) load(name string) error {
	data, err := os.ReadFile(e.Path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return ErrNotExist
	}
	if err != nil {
		return err
	}
	return e.decode(data)
}

func (e *Entry) decode(data []byte) error {
	var loaded Record
	err := json.Unmarshal(data, &loaded)
	if loaded.Format > Format {
		return fmt.Errorf("%w: container %s has state format %d, and this csbx reads up to %d", errNewerState, e.ID, loaded.Format, Format)
	}
	if err != nil || loaded.Format < 1 || loaded.ID != e.ID || loaded.Process == nil {
		return fmt.Errorf("the saved state of container %s is damaged; remove the container with `delete --force`", e.ID)
	}
	e.Record, e.Verdict, e.saved = loaded, loaded.Profile != "", data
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
			err = e.replace(name, data)
		}
	}
	// In this order, either a deleter reads what was written, or the writer learns of the deleter.
	if e.Evicted() {
		return ErrDeleted
	}
	if err != nil {
		return fmt.Errorf("save the state of container %s: %w", e.ID, err)
	}
	e.saved = data
	return nil
}

// replace reuses one draft, so that writers that are killed leave no more than that.
func (e *Entry) replace(name string, data []byte) error {
	draft, err := os.OpenFile(e.Path(draftFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = draft.Write(data)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return errors.Join(err, os.Remove(draft.Name()))
	}
	return os.Rename(draft.Name(), e.Path(name))
}

// Change runs an action on the current record under the lock, and saves the result.
// After a failure, the entry has the record that was last saved.
func (e *Entry) Change(action func() error) error {
	if err := e.Lock(); err != nil {
		return err
	}
	defer e.Unlock()
	return e.ChangeLocked(action)
}

// ChangeLocked is [Entry.Change] for the holder of the lock.
func (e *Entry) ChangeLocked(action func() error) error {
	if err := e.Load(); err != nil {
		return err
	}
	// A full disk must show now, and not once the guest and the state disagree.
	err := e.Save()
	if err == nil {
		err = action()
	}
	if err == nil {
		err = e.Save()
	}
	if err != nil {
		_ = e.decode(e.saved) // It is what was decoded or encoded before.
	}
	return err
}
