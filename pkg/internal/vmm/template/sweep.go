package template

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Sweep removes the templates whose directories are unwanted, and what dead makers
// left. It leaves those that are being made or used.
func Sweep(store string, unwanted func(dir string) bool) (err error) {
	for _, t := range list(store) {
		// This first look takes no lock, so that those who use the others need not wait.
		if t.missing() || unwanted(t.dir) {
			err = errors.Join(err, t.removeIf(unwanted))
		}
	}
	return err
}

// prune keeps the most recently used templates.
func prune(store string) error {
	var kept []string
	used := map[string]time.Time{}
	for _, t := range list(store) {
		if info, err := os.Stat(t.dir); err == nil {
			kept, used[t.dir] = append(kept, t.dir), info.ModTime()
		}
	}
	slices.SortFunc(kept, func(a, b string) int { return used[b].Compare(used[a]) })
	evicted := kept[min(MaxTemplates, len(kept)):]
	return Sweep(store, func(dir string) bool { return slices.Contains(evicted, dir) })
}

// list returns the templates that have a directory, a lock or a draft.
func list(store string) (all []Template) {
	entries, _ := os.ReadDir(store) // Before the first template there is none.
	for _, entry := range entries {
		if key, _, _ := strings.Cut(entry.Name(), "."); key != "" {
			all = append(all, Template{dir: filepath.Join(store, key)})
		}
	}
	return slices.CompactFunc(all, func(a, b Template) bool { return a.dir == b.dir })
}

func (t Template) missing() bool {
	_, err := os.Lstat(t.dir)
	return errors.Is(err, fs.ErrNotExist)
}

func (t Template) removeIf(unwanted func(dir string) bool) error {
	lock, err := t.tryLock()
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil
	}
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := errors.Join(t.removeDrafts(), removeUnheldIf(t.dir, unwanted)); err != nil || !t.missing() {
		return err
	}
	return os.RemoveAll(lock.Name())
}

func (t Template) removeDrafts() (err error) {
	store, key := filepath.Split(t.dir)
	entries, _ := os.ReadDir(store) // If it is gone, so are they.
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), key+draftSuffix) {
			err = errors.Join(err, RemoveUnheld(store+entry.Name()))
		}
	}
	return err
}
