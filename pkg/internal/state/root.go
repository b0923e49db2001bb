package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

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

// Claim makes a container's folder, which is what reserves its id. The entry
// is locked, and its record is not saved yet.
func (r Root) Claim(record Record) (*Entry, error) {
	if err := CheckID(record.ID); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(string(r), 0o700); err != nil {
		return nil, err
	}
	err := os.Mkdir(filepath.Join(string(r), record.ID), 0o700)
	if errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("%w: %s; delete it, or choose another", ErrExist, record.ID)
	}
	if err != nil {
		return nil, err
	}
	e, err := r.Open(record.ID)
	if err != nil {
		return nil, err
	}
	if err := e.Lock(); err != nil {
		e.Close()
		return nil, err
	}
	e.Record, e.Format = record, Format
	return e, nil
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
	marker := filepath.Join(string(r), bootFile)
	if seen, err := os.ReadFile(marker); err == nil && string(seen) == hostproc.BootID() {
		return nil, nil
	}
	records, err := r.List(func(error) {})
	for _, record := range records {
		if record.Creator.Boot != hostproc.BootID() {
			// Its cgroup went with that boot, and the name may be another's now.
			err = errors.Join(err, os.RemoveAll(filepath.Join(string(r), record.ID)))
			removed = append(removed, record)
		}
	}
	return removed, errors.Join(err, os.MkdirAll(string(r), 0o700), os.WriteFile(marker, []byte(hostproc.BootID()), 0o600))
}
