package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/sys/atomicwriter"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/vmm/template"
)

// These lie beside the unpacked parts. Each clone has an empty file, which is named after its monitor.
const (
	sourceFile  = "source"
	cloneFormat = "clone %d %d %s"
)

// source is a checkpoint's file, as it was when its checksums were last found right.
type source struct {
	Dev, Ino       uint64
	Size, Modified int64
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
// so on Firecracker the memory that they leave alone. It lasts as long as one of their monitors.
// A user may remove the store at any time, and open files would not do, since only one with a name can be mounted.
func (i *Image) Unpack(ctx context.Context, store string, monitor hostproc.Process) (dir string, err error) {
	i.store = store
	if err := os.MkdirAll(restoringDir(store), 0o700); err != nil {
		return "", err
	}
	if i.own, err = template.HoldNew(restoringDir(store), ""); err != nil {
		return "", err
	}
	dir = i.own.Name()
	if err = i.share(ctx); err == nil {
		name := fmt.Sprintf(cloneFormat, monitor.PID, monitor.StartTime, monitor.Boot)
		err = errors.Join(i.link(dir), os.WriteFile(filepath.Join(i.shared.Path(), name), nil, 0o600))
	}
	if err == nil || ctx.Err() != nil || errors.Is(err, errDamaged) || errors.Is(err, errCutShort) {
		return dir, err
	}
	logrus.Debugf("this container gets its own copy of the checkpoint: %v", err)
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
	this := source{Dev: stat.Dev, Ino: stat.Ino, Size: stat.Size, Modified: stat.Ctim.Nano()}
	note := func(dir string) error {
		text, _ := json.Marshal(this) // It has only numbers.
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

// Sweep removes the unpacked copies that no clone runs from, and what killed restores
// left. They hold a guest's secrets, and nothing tells csbx when a checkpoint is removed.
// It leaves what a restore is using, which sweeps when it is done.
func Sweep(store string) {
	// After a failure, the next sweep tries again.
	_ = template.Sweep(store, hasNoClone)
	restores, _ := os.ReadDir(restoringDir(store))
	for _, restore := range restores {
		_ = template.RemoveUnheld(filepath.Join(restoringDir(store), restore.Name()))
	}
}

// hasNoClone also forgets the clones that have ended.
func hasNoClone(dir string) bool {
	entries, _ := os.ReadDir(dir) // If it is gone, it has none.
	none := true
	for _, entry := range entries {
		var monitor hostproc.Process
		if _, err := fmt.Sscanf(entry.Name(), cloneFormat, &monitor.PID, &monitor.StartTime, &monitor.Boot); err != nil {
			continue
		}
		if monitor.Alive() {
			none = false
		} else {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // Another sweep may be first.
		}
	}
	return none
}
