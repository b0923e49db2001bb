package state

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Format is the version of the records. Later releases read every earlier one.
const Format = 2

var (
	// ErrDamaged is for a record that cannot be read.
	ErrDamaged = errors.New("damaged; remove the container with `delete --force`")

	errNewerState = errors.New("use the newer csbx that made it")
)

// record is a [Container] or a [Sandbox].
type record interface {
	// decode replaces the record, unless data is damaged.
	decode(data []byte) (ok bool)
}

// file keeps a record, which has a lock of its own.
type file struct {
	*Dir
	record      record
	name, spare string
	// migrate, if set, stands in for a file that an earlier format did not have.
	migrate func(name string) ([]byte, error)
	// lock is the directory for a container. A sandbox's is opened on first use.
	lock *os.File
	// saved is the record as it was last read or written.
	saved []byte
}

// Close releases the entry. The files stay.
func (f *file) Close() {
	f.lock.Close()
	f.open.Close()
}

// Load reads the record.
func (f *file) Load() error { return f.load(f.name) }

// Salvage is Load for what is to be removed, however damaged.
func (f *file) Salvage() error {
	for _, name := range []string{f.name, f.spare} {
		if err := f.load(name); !isDamage(err) {
			return err
		}
	}
	return nil // With neither file, nothing was made but the directory.
}

// isDamage tells a record that is lost from one that only this process cannot read.
func isDamage(err error) bool {
	isErr := func(target error) bool { return errors.Is(err, target) }
	return err != nil && !slices.ContainsFunc([]error{errNewerState, unix.EMFILE, unix.ENFILE, unix.ENOMEM}, isErr)
}

func (f *file) load(name string) error {
	data, err := os.ReadFile(f.Path(name))
	if errors.Is(err, fs.ErrNotExist) && f.migrate != nil {
		data, err = f.migrate(name)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return ErrNotExist
	} else if err != nil {
		return err
	}
	var head struct {
		Format int
		ID     string
	}
	if err = json.Unmarshal(data, &head); head.Format > Format {
		return fmt.Errorf("%w: container %s has state format %d, and this csbx reads up to %d", errNewerState, f.id, head.Format, Format)
	}
	if err != nil || head.Format < 1 || head.ID != f.id || !f.record.decode(data) {
		return fmt.Errorf("the saved state of container %s is %w", f.id, ErrDamaged)
	}
	f.saved = data
	return nil
}

// Save replaces the saved record.
func (f *file) Save() error { return f.save(f.name) }

// SaveFirst also keeps the copy that Salvage falls back on.
func (f *file) SaveFirst() error { return f.save(f.spare, f.name) }

func (f *file) save(names ...string) error {
	data, err := json.Marshal(f.record)
	for _, name := range names {
		if err == nil {
			err = f.replace(name, data)
		}
	}
	// In this order, either a deleter reads what was written, or the writer learns of the deleter.
	if f.Evicted() {
		return ErrDeleted
	}
	if err != nil {
		return fmt.Errorf("save the state of container %s: %w", f.id, err)
	}
	f.saved = data
	return nil
}

// replace reuses one draft, so that writers that are killed leave no more than that.
func (f *file) replace(name string, data []byte) error {
	draft, err := os.OpenFile(f.Path(f.name+draftSuffix), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = draft.Write(data)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return errors.Join(err, os.Remove(draft.Name()))
	}
	return os.Rename(draft.Name(), f.Path(name))
}

// Locked runs an action on the current record, under the lock.
func (f *file) Locked(ctx context.Context, action func() error) error {
	if err := f.Lock(ctx); err != nil {
		return err
	}
	defer f.Unlock()
	if err := f.Load(); err != nil {
		return err
	}
	return action()
}

// Change runs an action for the holder of the lock, and saves the result. After a
// failure, the entry has the record that was last saved.
func (f *file) Change(action func() error) error {
	// A full disk must show now, and not once the guest and the state disagree.
	err := f.Save()
	if err == nil {
		err = action()
	}
	if err == nil {
		err = f.Save()
	}
	if err != nil {
		f.record.decode(f.saved)
	}
	return err
}
