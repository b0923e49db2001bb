// Package configedit edits files that belong to the operator. It changes only
// the bytes that it must, keeps a backup, and replaces a file in one step.
package configedit

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const (
	maxSize      = 4 << 20
	backupSuffix = ".csbx-backup"
	utf8BOM      = "\ufeff"
)

// Change is a file as it is, and as it should be. Nil means that it does not exist.
type Change struct {
	Path     string
	Old, New []byte
	// Generated marks a file that is all csbx's, and needs no backup.
	Generated bool
}

// Read returns a change that leaves the file as it is.
func Read(path string) (Change, error) {
	change := Change{Path: path}
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		if _, err := os.Lstat(path); err == nil {
			return change, fmt.Errorf("%s is a link to a file that does not exist; make that file, or remove the link", path)
		}
		return change, nil
	}
	if err != nil {
		return change, err
	}
	if !info.Mode().IsRegular() || info.Size() > maxSize {
		return change, fmt.Errorf("%s is not a regular file of at most %d MiB", path, maxSize>>20)
	}
	if change.Old, err = os.ReadFile(path); err != nil {
		return change, err
	}
	if bytes.IndexByte(change.Old, 0) >= 0 {
		return change, fmt.Errorf("%s is in UTF-16, or is not text; save it as UTF-8", path)
	}
	change.New = change.Old
	return change, nil
}

// Needed tells whether applying the change would do anything.
func (c Change) Needed() bool {
	return (c.Old == nil) != (c.New == nil) || !bytes.Equal(c.Old, c.New)
}

// SetText makes text the new one. With none, a file that csbx made is removed.
func (c *Change) SetText(text []byte) {
	if c.New = append([]byte{}, text...); len(text) == 0 && !c.HasBackup() {
		c.New = nil
	}
}

// BackupPath is where the file is kept as it was before csbx last added to it.
func (c Change) BackupPath() string { return c.Path + backupSuffix }

// RemoveBackups removes those of the files in dir.
func RemoveBackups(dir string) (err error) {
	entries, _ := os.ReadDir(dir) // Then there are none.
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), backupSuffix) {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// HasBackup tells a file that was there before from one that csbx made.
func (c Change) HasBackup() bool {
	_, err := os.Stat(c.BackupPath())
	return err == nil
}

// Backup saves the old text, with the file's owner and mode: it may hold a
// proxy's password.
func (c Change) Backup() error {
	like, err := os.Stat(c.Path)
	if err != nil {
		return err
	}
	return replace(c.BackupPath(), c.Old, like.Mode(), like)
}

// Apply makes the change. A link stays a link, and a file keeps its owner and mode.
func (c Change) Apply() error {
	if c.New == nil {
		RemoveDrafts(filepath.Dir(c.Path))
		return os.Remove(c.Path)
	}
	if c.Old == nil {
		// Everyone may read these, whatever the caller's umask.
		defer syscall.Umask(syscall.Umask(0o022))
		if err := os.MkdirAll(filepath.Dir(c.Path), 0o755); err != nil {
			return err
		}
		if bytes.HasPrefix(c.New, []byte("#!")) {
			return replace(c.Path, c.New, 0o755, nil)
		}
		return replace(c.Path, c.New, 0o644, nil)
	}
	target, err := filepath.EvalSymlinks(c.Path)
	if err != nil {
		return err
	}
	like, err := os.Stat(target)
	if err != nil {
		return err
	}
	return replace(target, c.New, like.Mode(), like)
}

// DraftPrefix starts the name of a file or directory that is still being written.
const DraftPrefix = ".csbx-draft-"

// RemoveDrafts removes those that a killed install has left in dir. One that is
// still running then fails, and puts no partial file in place.
func RemoveDrafts(dir string) {
	entries, _ := os.ReadDir(dir) // Writing there meets the same failure.
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), DraftPrefix) {
			_ = os.RemoveAll(filepath.Join(dir, entry.Name())) // It is in nobody's way.
		}
	}
}

// Try calls use with a draft of the file at path. The draft lies beside the file,
// so that relative paths in it mean the same.
func Try(path string, text []byte, use func(draft string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	draft := filepath.Join(filepath.Dir(path), DraftPrefix+"trial")
	defer os.Remove(draft)
	if err := os.WriteFile(draft, text, 0o600); err != nil {
		return err
	}
	return use(draft)
}

func replace(path string, text []byte, mode fs.FileMode, ownedLike fs.FileInfo) error {
	RemoveDrafts(filepath.Dir(path))
	file, err := os.CreateTemp(filepath.Dir(path), DraftPrefix)
	if err != nil {
		return fmt.Errorf("write %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(file.Name())
	_, err = file.Write(text)
	if err == nil && ownedLike != nil {
		owner := ownedLike.Sys().(*syscall.Stat_t)
		err = file.Chown(int(owner.Uid), int(owner.Gid))
	}
	if err := errors.Join(err, file.Chmod(mode.Perm()), file.Sync(), file.Close()); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return os.Rename(file.Name(), path)
}

// WriteDiff prints the lines from the first to the last that differ.
func (c Change) WriteDiff(w io.Writer) {
	before, after := slices.Collect(strings.Lines(string(c.Old))), slices.Collect(strings.Lines(string(c.New)))
	for len(before) > 0 && len(after) > 0 && before[0] == after[0] {
		before, after = before[1:], after[1:]
	}
	for len(before) > 0 && len(after) > 0 && before[len(before)-1] == after[len(after)-1] {
		before, after = before[:len(before)-1], after[:len(after)-1]
	}
	for _, line := range before {
		fmt.Fprintln(w, "  -", strings.TrimRight(line, "\r\n"))
	}
	for _, line := range after {
		fmt.Fprintln(w, "  +", strings.TrimRight(line, "\r\n"))
	}
}

// lineEnd returns the line end that text uses.
func lineEnd(text []byte) string {
	if bytes.Contains(text, []byte("\r\n")) {
		return "\r\n"
	}
	return "\n"
}

// place returns name:line:column for an offset of text.
func place(name string, text []byte, offset int) string {
	before := text[:max(0, min(offset, len(text)))]
	return fmt.Sprintf("%s:%d:%d", name, 1+bytes.Count(before, []byte("\n")), len(before)-bytes.LastIndexByte(before, '\n'))
}
