package setup

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/configedit"
	"github.com/csbx/csbx/pkg/internal/settings"
)

const nodeDir = "/opt/csbx"

// buildStore is the directory that holds csbx on a Kubernetes node:
//
//	builds/HASH/  the files of one image
//	current       a link to the build that new pods get
//	created       the directories elsewhere that the node did not have
//	rejected      a configuration with which containerd did not come back
//
// A shim calls the csbx-runtime beside its own file, so a pod keeps its build, and
// an upgrade is the one step of moving the link.
type buildStore string

// build is a directory with bin/ and lib/.
type build string

func (b build) binDir() string { return filepath.Join(string(b), "bin") }

func (b build) exists() bool {
	_, err := os.Stat(string(b))
	return err == nil
}

// isNodeBuild tells whether a program's real path is in a node's store.
func isNodeBuild(program string) bool { return buildStore(nodeDir).buildOf(program) != "" }

// buildOf names the build that has a program's real path, if any. /opt may be a link.
func (s buildStore) buildOf(program string) string {
	dir, err := filepath.EvalSymlinks(s.path("builds"))
	if rest, found := strings.CutPrefix(program, dir+"/"); err == nil && found {
		id, _, _ := strings.Cut(rest, "/")
		return id
	}
	return ""
}

func (s buildStore) path(name string) string { return filepath.Join(string(s), name) }

func (s buildStore) current() build { return build(s.path("current")) }

// create makes the store if there is none, and notes which of dirs do not exist yet.
func (s buildStore) create(dirs ...string) error {
	if err := os.MkdirAll(s.path("builds"), 0o755); err != nil {
		return err
	}
	note, err := configedit.Read(s.path("created"))
	if err != nil || note.Old != nil {
		return err
	}
	dirs = slices.DeleteFunc(dirs, func(dir string) bool {
		_, err := os.Lstat(dir)
		return err == nil
	})
	note.SetText([]byte(strings.Join(dirs, "\n") + "\n"))
	return note.Apply()
}

// add copies an image's files, unless they are there. It removes the other builds
// but the current one and those that pods run from.
func (s buildStore) add(image fs.FS) (build, error) {
	id, err := hashOf(image)
	if err != nil {
		return "", err
	}
	dir := s.path("builds")
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", err
	}
	current, _ := os.Readlink(string(s.current())) // There is none at first.
	keep := append(s.inUse(), id, filepath.Base(current))
	for _, entry := range entries {
		if !slices.Contains(keep, entry.Name()) {
			if err := discard(filepath.Join(dir, entry.Name())); err != nil {
				return "", err
			}
		}
	}
	b, draft := build(filepath.Join(dir, id)), filepath.Join(dir, configedit.DraftPrefix+id)
	if b.exists() {
		return b, nil
	}
	if err := os.CopyFS(draft, image); err != nil {
		return "", errors.Join(fmt.Errorf("copy csbx to %s: %w", dir, err), os.RemoveAll(draft))
	}
	parent, err := os.Open(dir)
	if err != nil {
		return "", err
	}
	defer parent.Close()
	if err := unix.Syncfs(int(parent.Fd())); err != nil {
		return "", os.NewSyscallError("syncfs", err)
	}
	return b, os.Rename(draft, string(b))
}

// discard leaves no part of a build under its name, should it be interrupted.
func discard(dir string) error {
	if err := os.Rename(dir, dir+"~"); err != nil {
		return err
	}
	return os.RemoveAll(dir + "~")
}

func hashOf(image fs.FS) (string, error) {
	hash := sha256.New()
	err := fs.WalkDir(image, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		file, err := image.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		size, err := io.Copy(hash, file)
		fmt.Fprintf(hash, "%q %d\n", name, size)
		return err
	})
	return fmt.Sprintf("%.6x", hash.Sum(nil)), err
}

// choose makes a build the current one.
func (s buildStore) choose(b build) error {
	draft := s.path(configedit.DraftPrefix + "current")
	configedit.RemoveDrafts(string(s))
	if err := os.Symlink(filepath.Join("builds", filepath.Base(string(b))), draft); err != nil {
		return err
	}
	return os.Rename(draft, string(s.current()))
}

// inUse names the builds that a process runs from.
func (s buildStore) inUse() (ids []string) {
	processes, _ := filepath.Glob("/proc/[0-9]*") // The pattern is valid.
	for _, process := range processes {
		program, _ := os.Readlink(process + "/exe") // A kernel thread has none.
		if id := s.buildOf(program); id != "" {
			ids = append(ids, id)
		}
	}
	return ids
}

// awaitUnused calls waiting once, if it has to wait.
func (s buildStore) awaitUnused(ctx context.Context, waiting func()) error {
	for first := true; len(s.inUse()) > 0; first = false {
		if first {
			waiting()
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pollInterval):
		}
	}
	return nil
}

// remove deletes the store, and the directories that came with it. The pods' reports
// stay, as do the operator's own configuration files.
func (s buildStore) remove() error {
	note, err := configedit.Read(s.path("created"))
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(note.Old)) {
		dir := strings.TrimSuffix(line, "\n")
		if dir == settings.DefaultDataDir {
			err = errors.Join(err, clearData(dir))
		}
		_ = unix.Rmdir(dir) // Only if it is empty.
	}
	if err != nil {
		return err
	}
	if err := os.RemoveAll(string(s.current())); err != nil {
		return err
	}
	return os.RemoveAll(string(s))
}

// clearData empties a data directory, but for the reports.
func clearData(dir string) (err error) {
	reports := (&settings.Settings{DataDir: dir}).ReportDir()
	entries, _ := os.ReadDir(dir) // It may never have been made.
	for _, entry := range entries {
		if path := filepath.Join(dir, entry.Name()); path != reports {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	_ = unix.Rmdir(reports) // Only if it is empty.
	return err
}
