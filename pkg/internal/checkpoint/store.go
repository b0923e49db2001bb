package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/moby/sys/atomicwriter"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm/template"
)

// sourceFile lies beside the unpacked parts.
const sourceFile = "source"

// source is a checkpoint's file, as it was when its checksums were last found right.
type source struct {
	Path           string
	Dev, Ino       uint64
	Size, Modified int64
}

func sourceOf(path string, stat *unix.Stat_t) source {
	return source{Path: path, Dev: stat.Dev, Ino: stat.Ino, Size: stat.Size, Modified: stat.Ctim.Nano()}
}

func readSource(dir string) (s source, err error) {
	text, err := os.ReadFile(filepath.Join(dir, sourceFile))
	if err == nil {
		err = json.Unmarshal(text, &s)
	}
	return s, err
}

// restoringDir lies beside the store, and has a directory for each restore under way.
func restoringDir(store string) string { return filepath.Join(filepath.Dir(store), "restoring") }

// Unpack returns a directory that holds the parts until the image is closed.
//
// They are links to a copy in store, which all clones of one checkpoint share, and
// so on Firecracker the memory that they leave alone. A user may remove the store at
// any time, and open files would not do, since only one with a name can be mounted.
func (i *Image) Unpack(ctx context.Context, store string) (dir string, err error) {
	i.store = store
	if err := os.MkdirAll(restoringDir(store), 0o700); err != nil {
		return "", err
	}
	if i.own, err = template.HoldNew(restoringDir(store), ""); err != nil {
		return "", err
	}
	dir = i.own.Name()
	if err = i.share(ctx); err == nil {
		err = i.link(dir)
	}
	if err == nil || ctx.Err() != nil || errors.Is(err, errDamaged) || errors.Is(err, errCutShort) {
		return dir, err
	}
	logrus.Debugf("this clone gets a copy of its own of the checkpoint: %v", err)
	for _, name := range i.partNames() {
		// Writing through a link would change the shared copy.
		if err := os.RemoveAll(filepath.Join(dir, name)); err != nil {
			return "", err
		}
	}
	return dir, i.unpack(dir)
}

func (i *Image) partNames() (names []string) {
	for _, part := range parts {
		if _, has := i.Sections[part]; has {
			names = append(names, string(part))
		}
	}
	return names
}

// share holds the copy in the store. A file is read whole just once, unless it changes.
func (i *Image) share(ctx context.Context) (err error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(i.file.Fd()), &stat); err != nil {
		return err
	}
	this := sourceOf(i.file.Name(), &stat)
	note := func(dir string) error {
		text, _ := json.Marshal(this) // It has only numbers and a string.
		return atomicwriter.WriteFile(filepath.Join(dir, sourceFile), text, 0o600)
	}
	i.shared, err = template.Named(i.store, fmt.Sprintf("%x", i.digest), i.partNames()).Ensure(ctx, func(dir string) error {
		Sweep(i.store)
		if err := i.unpack(dir); err != nil {
			return err
		}
		return note(dir)
	})
	if err != nil {
		return err
	}
	if last, _ := readSource(i.shared.Path()); last == this {
		return nil
	}
	if err := i.unpack(""); err != nil {
		return err
	}
	return note(i.shared.Path())
}

func (i *Image) link(dir string) error {
	for _, name := range i.partNames() {
		if err := os.Link(filepath.Join(i.shared.Path(), name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// Sweep removes the unpacked copies whose checkpoint has been removed or replaced,
// and what killed restores left, since they hold its secrets. It leaves what a restore
// is using, which sweeps when it is done. Clones that run keep their files open.
func Sweep(store string) {
	// After a failure, the next sweep tries again.
	_ = template.Sweep(store, isOrphan)
	restores, _ := os.ReadDir(restoringDir(store))
	for _, restore := range restores {
		_ = template.RemoveUnheld(filepath.Join(restoringDir(store), restore.Name()))
	}
}

func isOrphan(dir string) bool {
	last, err := readSource(dir)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist) // Someone has removed a part of it.
	}
	var stat unix.Stat_t
	err = unix.Stat(last.Path, &stat)
	return errors.Is(err, unix.ENOENT) || err == nil && sourceOf(last.Path, &stat) != last
}
