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

	"github.com/opencontainers/runtime-spec/specs-go"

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

// CheckID refuses an id that could not name a container's directory.
func CheckID(id string) error {
	if len(id) > maxIDLength || !idPattern.MatchString(id) || id == "." || id == ".." {
		return fmt.Errorf("invalid container ID %.80q; use up to %d letters, digits and the characters _ + . -", id, maxIDLength)
	}
	return nil
}

// Root is the directory that holds a directory for each container.
type Root string

func (r Root) path(id string) string { return filepath.Join(string(r), id) }

// Claim makes a container's directory, which is what reserves its id, and saves the
// record there. The entry is locked.
func (r Root) Claim(record Container) (*ContainerEntry, error) {
	if err := CheckID(record.ID); err != nil {
		return nil, err
	}
	for {
		e, err := r.claim(record.ID)
		if errors.Is(err, ErrNotExist) {
			continue // Someone has just removed the directory.
		}
		if err != nil {
			return nil, err
		}
		e.Container, e.Format = record, Format
		if err := e.Save(); err != nil {
			defer e.Close()
			_ = e.Remove() // What is left of it can be claimed.
			return nil, err
		}
		return e, nil
	}
}

// claim locks a directory that has no record. It may be what is left of a process
// that was killed as it made or removed the directory.
func (r Root) claim(id string) (_ *ContainerEntry, err error) {
	if err := os.MkdirAll(r.path(id), 0o700); err != nil {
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
	// What follows the record's removal is the work of evicted processes.
	left := []string{containerFile + draftSuffix, sandboxFile + draftSuffix, sandboxFile, sandboxSpare, sandboxLock, evictedFile}
	if !locked || slices.ContainsFunc(names, func(name string) bool { return !slices.Contains(left, name) }) {
		return nil, fmt.Errorf("%w: %s; delete it, or choose another", ErrExist, id)
	}
	for _, name := range names {
		err = errors.Join(err, os.RemoveAll(e.Path(name)))
	}
	return e, err
}

// Open finds a container's directory, and reads nothing. The caller closes it.
func (r Root) Open(id string) (*ContainerEntry, error) {
	if err := CheckID(id); err != nil {
		return nil, err
	}
	dir, err := r.open(id, r.path(id))
	if err != nil {
		return nil, err
	}
	e := &ContainerEntry{Container: Container{ID: id}}
	e.file = file{Dir: dir, record: &e.Container, name: containerFile, spare: containerSpare, lock: dir.open}
	return e, nil
}

func (r Root) open(id, path string) (*Dir, error) {
	dir, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotExist
	}
	return &Dir{Root: r, id: id, open: dir}, err
}

// Load is Open with the record read.
func (r Root) Load(id string) (*ContainerEntry, error) {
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
func (r Root) List(skipped func(error)) ([]Container, error) {
	names, err := os.ReadDir(string(r))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var records []Container
	for _, name := range names {
		if !name.IsDir() {
			continue
		}
		if e, err := r.Load(name.Name()); err == nil {
			records = append(records, e.Container)
			e.Close()
		} else if !errors.Is(err, ErrNotExist) {
			skipped(err)
		}
	}
	return records, nil
}

// Living returns the containers that have not stopped.
func (r Root) Living() []Container {
	records, _ := r.List(func(error) {}) // One that cannot be read holds nothing.
	return slices.DeleteFunc(records, func(c Container) bool { return c.CurrentStatus() == specs.StateStopped })
}

// Sweep removes, once for each boot of the host, the containers of earlier
// boots, and returns them. It matters where the root is not on a tmpfs.
func (r Root) Sweep() (removed []Container, err error) {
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
