// Package template keeps snapshots of booted guests that have never seen a
// container, so that a sandbox can start by restoring one.
//
// A template is a directory named by a hash of all that makes it valid. It gets
// its name only when it is whole, and never changes after that. csbx removes none
// that is [Held]. A user may remove any at any time: a clone that runs has its
// files open, and one that is starting gets an error, and never a mix of two.
package template

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// MaxTemplates bounds the store. Each takes what its guest had touched.
	MaxTemplates = 8

	sealFile    = "seal"
	lockSuffix  = ".lock"
	draftSuffix = ".draft"
)

// Template is the place of one template in a store. It may not exist yet.
type Template struct {
	dir string
	// files are the names that it must hold.
	files []string
}

// Find returns the template for a machine on a VMM, in the directory store.
func Find(store, program string, machine vmm.Machine) (Template, error) {
	// The runtime is in the key, because it decides devices and kernel arguments.
	paths := []string{"/proc/self/exe", program, machine.Kernel, machine.Initramfs}
	if machine.Modules != "" {
		paths = append(paths, machine.Modules)
	}
	files, err := identify(paths, true)
	if err != nil {
		return Template{}, err
	}
	shape, err := json.Marshal(machine)
	if err != nil {
		return Template{}, err
	}
	held := []string{vmm.StateFile, vmm.MemoryFile}
	if machine.Disk != nil {
		held = append(held, vmm.DiskFile)
	}
	return Named(store, fmt.Sprintf("%d\n%s%s", protocol.Version, files, shape), held), nil
}

// Named returns the place for a snapshot of these files, which name identifies. It lasts
// for one boot of the host, which stands for its CPU, microcode and KVM.
func Named(store, name string, files []string) Template {
	key := sha256.Sum256([]byte(hostproc.BootID() + "\n" + name))
	return Template{dir: filepath.Join(store, fmt.Sprintf("%x", key[:12])), files: files}
}

// identify describes files so that any change to them shows. Hashing their
// contents would take longer than a warm start does. The time of the last change to
// the inode is left out for files that get further links.
func identify(paths []string, withChangeTime bool) (string, error) {
	var identity strings.Builder
	for _, path := range paths {
		var stat unix.Stat_t
		if err := unix.Stat(path, &stat); err != nil {
			return "", &os.PathError{Op: "stat", Path: path, Err: err}
		}
		if !withChangeTime {
			stat.Ctim = unix.Timespec{}
		}
		fmt.Fprintln(&identity, stat.Dev, stat.Ino, stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano())
	}
	return identity.String(), nil
}

// Ensure makes the template with snapshot, unless it is there and intact. Of
// concurrent callers one makes it, and the others wait. The caller closes the result.
func (t Template) Ensure(ctx context.Context, snapshot func(dir string) error) (Held, error) {
	if held, ok := t.use(); ok {
		return held, nil
	}
	store, key := filepath.Split(t.dir)
	if err := os.MkdirAll(store, 0o700); err != nil {
		return Held{}, err
	}
	lock, err := t.lock(ctx)
	if err != nil {
		return Held{}, err
	}
	defer lock.Close()
	if held, ok := t.use(); ok {
		return held, nil
	}
	if err := errors.Join(os.RemoveAll(t.dir), t.removeDrafts()); err != nil {
		return Held{}, err
	}
	// A user who removes the lock lets a second maker in, so each has its own draft.
	draft, err := HoldNew(store, key+draftSuffix)
	if err != nil {
		return Held{}, err
	}
	if err = snapshot(draft.Name()); err == nil {
		err = t.seal(draft.Name())
	}
	if err == nil {
		err = os.Rename(draft.Name(), t.dir)
	}
	if err == nil {
		err = prune(store)
	}
	if err != nil {
		defer draft.Close()
		return Held{}, errors.Join(err, os.RemoveAll(draft.Name()))
	}
	return draft, nil
}

// Discard empties a template that has proved useless, so that it is made anew.
func (t Template) Discard(held Held) (err error) {
	for _, path := range append(t.paths(held.Path()), filepath.Join(held.Path(), sealFile)) {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}

// use holds the template if it is as it was sealed, and marks it as used.
func (t Template) use() (Held, bool) {
	held, err := hold(t.dir)
	if err != nil {
		return Held{}, false
	}
	sealed, sealErr := os.ReadFile(filepath.Join(held.Path(), sealFile))
	now, err := identify(t.paths(held.Path()), false)
	if sealErr == nil && err == nil && now == string(sealed) && os.Chtimes(held.Path(), time.Time{}, time.Now()) == nil {
		return held, true
	}
	held.Close()
	return Held{}, false
}

// paths lists the files that the template, or its draft, has in dir.
func (t Template) paths(dir string) (paths []string) {
	for _, name := range t.files {
		paths = append(paths, filepath.Join(dir, name))
	}
	return paths
}

// seal needs no fsync: after a crash the host's boot, and so every key, is new.
func (t Template) seal(dir string) error {
	for _, path := range t.paths(dir) {
		if err := os.Chmod(path, 0o444); err != nil {
			return err
		}
	}
	identity, err := identify(t.paths(dir), false)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, sealFile), []byte(identity), 0o400)
}

func (t Template) lock(ctx context.Context) (*os.File, error) {
	const interval = 10 * time.Millisecond // flock itself cannot be given a deadline.
	for {
		lock, err := t.tryLock()
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return lock, err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("wait for another sandbox to make the template: %w", ctx.Err())
		case <-time.After(interval):
		}
	}
}

// tryLock takes the lock for making or removing the template.
func (t Template) tryLock() (*os.File, error) {
	return lockFile(t.dir+lockSuffix, os.O_CREATE|os.O_RDWR, unix.LOCK_EX)
}
