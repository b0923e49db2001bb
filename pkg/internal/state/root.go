package state

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/csbx/csbx/pkg/internal/hostproc"
)

// Engines match the text of these errors, so it is runc's.
var (
	ErrNotExist = errors.New("container does not exist")
	ErrExist    = errors.New("container with given ID already exists")
)

const (
	maxIDLength = 200
	// bootFile in the root names the host's boot. No container can have that id.
	bootFile = "@boot"
)

var idPattern = regexp.MustCompile(`^[\w+.-]+$`)

// CheckID refuses an id that could not name a container's folder.
func CheckID(id string) error {
	if len(id) > maxIDLength || !idPattern.MatchString(id) || id == "." || id == ".." {
		return fmt.Errorf("invalid container ID %.80q; use up to %d letters, digits and the characters _ + . -", id, maxIDLength)
	}
	return nil
}

// Root is the folder that holds a folder for each container.
type Root string

// Claim makes a container's folder, which is what reserves its id, and saves the
// record there. The entry is locked.
func (r Root) Claim(record Record) (*Entry, error) {
	if err := CheckID(record.ID); err != nil {
		return nil, err
	}
	for {
		e, err := r.claim(record.ID)
		if errors.Is(err, ErrNotExist) {
			continue // Someone has just removed the folder.
		}
		if err != nil {
			return nil, err
		}
		e.Record, e.Format = record, Format
		if err := e.Save(); err != nil {
			defer e.Close()
			_ = e.Remove() // What is left of it can be claimed.
			return nil, err
		}
		return e, nil
	}
}

// claim locks a folder that has no record. It may be what is left of a process
// that was killed as it made or removed the folder.
func (r Root) claim(id string) (_ *Entry, err error) {
	if err := os.MkdirAll(filepath.Join(string(r), id), 0o700); err != nil {
		return nil, err
	}
	e, err := r.Open(id)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			e.Close()
		}
	}()
	locked, err := e.TryLock()
	if err != nil {
		return nil, err
	}
	names, err := e.names()
	if err != nil {
		return nil, err
	}
	if !locked || slices.ContainsFunc(names, func(name string) bool { return name != draftFile && name != evictedFile }) {
		return nil, fmt.Errorf("%w: %s; delete it, or choose another", ErrExist, id)
	}
	return e, os.RemoveAll(e.Path(evictedFile))
}

// Open finds a container's folder, and reads nothing. The caller closes it.
func (r Root) Open(id string) (*Entry, error) {
	if err := CheckID(id); err != nil {
		return nil, err
	}
	dir, err := os.Open(filepath.Join(string(r), id))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotExist
	}
	if err != nil {
		return nil, err
	}
	return &Entry{Record: Record{ID: id}, Root: r, dir: dir}, nil
}

// Load is Open with the record read.
func (r Root) Load(id string) (*Entry, error) {
	e, err := r.Open(id)
	if err != nil {
		return nil, err
	}
	if err := e.Load(); err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

// List returns every record that can be read, and tells skipped why any other cannot.
func (r Root) List(skipped func(error)) ([]Record, error) {
	names, err := os.ReadDir(string(r))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var records []Record
	for _, name := range names {
		if !name.IsDir() {
			continue
		}
		if e, err := r.Load(name.Name()); err == nil {
			records = append(records, e.Record)
			e.Close()
		} else if !errors.Is(err, ErrNotExist) {
			skipped(err)
		}
	}
	return records, nil
}

// Sweep removes, once for each boot of the host, the containers of earlier
// boots, and returns them. It matters where the root is not on a tmpfs.
func (r Root) Sweep() (removed []Record, err error) {
	self, err := hostproc.Identify(os.Getpid())
	if err != nil {
		return nil, err
	}
	marker := filepath.Join(string(r), bootFile)
	if seen, err := os.ReadFile(marker); err == nil && string(seen) == self.Boot {
		return nil, nil
	}
	records, err := r.List(func(error) {})
	for _, record := range records {
		if record.Creator.Boot == self.Boot {
			continue
		}
		// Its cgroup went with that boot, and the name may be another's now.
		if removeErr := r.removeFrom(record.Creator.Boot, record.ID); removeErr == nil {
			removed = append(removed, record)
		} else if !errors.Is(removeErr, ErrNotExist) {
			err = errors.Join(err, removeErr)
		}
	}
	if err != nil {
		return removed, err // The next sweep tries again.
	}
	return removed, errors.Join(os.MkdirAll(string(r), 0o700), os.WriteFile(marker, []byte(self.Boot), 0o600))
}

// removeFrom removes a container if it is from that boot. Since it was listed,
// another process may have swept it, and made a new one of the same id.
func (r Root) removeFrom(boot, id string) error {
	e, err := r.Load(id)
	if err != nil {
		return err
	}
	defer e.Close()
	if e.Creator.Boot != boot {
		return ErrNotExist
	}
	if locked, err := e.LockSoon(); !locked {
		return cmp.Or(err, fmt.Errorf("another process is at work on container %s", id))
	}
	return e.Remove()
}
