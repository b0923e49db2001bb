package oneshot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/internal/report"
)

// resultFile is the file of do's --report. The command may be able to write to
// it or replace it, through a volume or --keep, so it is filled when that is over.
type resultFile struct {
	file *os.File
	// dir holds it, unless it is a device or one of the caller's descriptors.
	dir *os.Root
}

// newResultFile returns nil if there is no --report.
func newResultFile(open func() (*os.File, error)) (*resultFile, error) {
	file, err := open()
	if file == nil {
		return nil, err
	}
	r := &resultFile{file: file}
	if info, err := os.Lstat(file.Name()); err == nil && info.Mode().IsRegular() {
		if r.dir, err = os.OpenRoot(filepath.Dir(file.Name())); err != nil {
			return nil, fmt.Errorf("--report: %w", err)
		}
	}
	return r, nil
}

// write does nothing for nil. own, if set, is the result of a fork's command, and replaces
// that of the saved one.
func (r *resultFile) write(runtime *container.Runtime, id string, own *report.Result) error {
	if r == nil {
		return nil
	}
	result, err := runtime.Report(id)
	if err != nil {
		return err
	}
	if own != nil {
		// The sandbox also has those that the host saw, such as a denied connection.
		events, truncated := result.Events, result.Truncated
		for _, event := range own.Events {
			if !slices.ContainsFunc(events, func(other report.Event) bool { return reflect.DeepEqual(event, other) }) {
				events = append(events, event)
			}
		}
		result.Result = *own
		result.Events, result.Truncated = events, truncated || own.Truncated
	}
	path := r.file.Name()
	if r.dir != nil {
		defer r.dir.Close()
		if err := r.reclaim(filepath.Base(path)); err != nil {
			return err
		}
	}
	if found, _ := os.Stat(path); r.dir != nil && !r.is(found) {
		return errors.Join(fmt.Errorf("a directory above %s was replaced; ask `report %s` instead", path, id), r.file.Close())
	}
	return report.Write(r.file, result)
}

// reclaim leaves an empty file of this process's own under the name.
func (r *resultFile) reclaim(name string) (err error) {
	if found, _ := r.dir.Lstat(name); r.is(found) {
		return r.file.Truncate(0)
	}
	r.file.Close()
	if err = r.dir.Remove(name); err == nil || errors.Is(err, os.ErrNotExist) {
		r.file, err = r.dir.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	}
	return err
}

func (r *resultFile) is(found os.FileInfo) bool {
	own, err := r.file.Stat()
	return err == nil && os.SameFile(own, found)
}
