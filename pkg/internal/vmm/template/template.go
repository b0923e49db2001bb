// Package template keeps snapshots of booted guests that have never seen a
// container, so that a sandbox can start by restoring one.
//
// A template is a folder named by a hash of all that makes it valid. It gets
// its name only when it is whole, and never changes after that. Removing one
// is safe at any time, since a clone holds its files open.
package template

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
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
	dir     string
	hasDisk bool
}

// Find returns the template for a machine on a VMM, in the folder store.
func Find(store, program string, machine vmm.Machine) (Template, error) {
	// The runtime is in the key, because it decides devices and kernel arguments.
	paths := []string{"/proc/self/exe", program, machine.Kernel, machine.Initramfs}
	if machine.Modules != "" {
		paths = append(paths, machine.Modules)
	}
	files, err := identify(paths...)
	if err != nil {
		return Template{}, err
	}
	shape, err := json.Marshal(machine)
	if err != nil {
		return Template{}, err
	}
	// The host's boot stands for its CPU, microcode and KVM.
	key := sha256.Sum256(fmt.Appendf(nil, "%d\n%s\n%s%s", protocol.Version, hostproc.BootID(), files, shape))
	return Template{dir: filepath.Join(store, fmt.Sprintf("%x", key[:12])), hasDisk: machine.Disk != nil}, nil
}

// identify describes files so that any change to them shows. Hashing their
// contents would take longer than a warm start does.
func identify(paths ...string) (string, error) {
	var identity strings.Builder
	for _, path := range paths {
		var stat unix.Stat_t
		if err := unix.Stat(path, &stat); err != nil {
			return "", &os.PathError{Op: "stat", Path: path, Err: err}
		}
		fmt.Fprintln(&identity, stat.Dev, stat.Ino, stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano())
	}
	return identity.String(), nil
}

// Dir is the folder of the snapshot.
func (t Template) Dir() string { return t.dir }

// Ensure makes the template with snapshot, unless it is there and intact. Of
// concurrent callers one makes it, and the others wait.
func (t Template) Ensure(ctx context.Context, snapshot func(dir string) error) error {
	if t.use() {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(t.dir), 0o700); err != nil {
		return err
	}
	lock, err := t.lock(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	if t.use() {
		return nil
	}
	draft := t.dir + draftSuffix
	defer os.RemoveAll(draft)
	if err := errors.Join(t.Discard(), os.RemoveAll(draft), os.Mkdir(draft, 0o700)); err != nil {
		return err
	}
	if err := snapshot(draft); err != nil {
		return err
	}
	if err := t.seal(draft); err != nil {
		return err
	}
	if err := os.Rename(draft, t.dir); err != nil {
		return err
	}
	return prune(filepath.Dir(t.dir))
}

// Discard removes the template.
func (t Template) Discard() error { return os.RemoveAll(t.dir) }

// use tells whether the template is as it was sealed, and marks it as used.
func (t Template) use() bool {
	sealed, err := os.ReadFile(filepath.Join(t.dir, sealFile))
	if err != nil {
		return false
	}
	now, err := identify(t.files(t.dir)...)
	return err == nil && now == string(sealed) && os.Chtimes(t.dir, time.Time{}, time.Now()) == nil
}

// files lists those that the template, or its draft, has in dir.
func (t Template) files(dir string) []string {
	paths := []string{filepath.Join(dir, vmm.StateFile), filepath.Join(dir, vmm.MemoryFile)}
	if t.hasDisk {
		paths = append(paths, filepath.Join(dir, vmm.DiskFile))
	}
	return paths
}

// seal needs no fsync: after a crash the host's boot, and so every key, is new.
func (t Template) seal(dir string) error {
	for _, path := range t.files(dir) {
		if err := os.Chmod(path, 0o444); err != nil {
			return err
		}
	}
	identity, err := identify(t.files(dir)...)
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

func (t Template) tryLock() (*os.File, error) {
	lock, err := os.OpenFile(t.dir+lockSuffix, os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		err = unix.Fstat(int(lock.Fd()), &stat)
	}
	if err == nil && stat.Nlink == 0 {
		err = unix.EWOULDBLOCK // It was pruned meanwhile, and guards nothing.
	}
	if err != nil {
		lock.Close()
		return nil, err
	}
	return lock, nil
}

// prune keeps the most recently used templates, and removes the others and
// what dead makers left. Every template has a lock file, made before all else.
func prune(store string) error {
	locks, err := filepath.Glob(filepath.Join(store, "*"+lockSuffix))
	if err != nil {
		return err
	}
	used := map[Template]time.Time{}
	var all []Template
	for _, lock := range locks {
		t := Template{dir: strings.TrimSuffix(lock, lockSuffix)}
		if info, err := os.Stat(t.dir); err == nil {
			used[t] = info.ModTime()
		}
		all = append(all, t)
	}
	slices.SortFunc(all, func(a, b Template) int { return used[b].Compare(used[a]) })
	for _, t := range all[min(MaxTemplates, len(used)):] {
		if lock, lockErr := t.tryLock(); lockErr == nil {
			err = errors.Join(err, t.Discard(), os.RemoveAll(t.dir+draftSuffix), os.Remove(lock.Name()), lock.Close())
		}
	}
	return err
}
