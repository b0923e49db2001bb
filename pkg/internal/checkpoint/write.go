package checkpoint

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// FileName is a checkpoint's one file, in the folder that the caller names.
	// Podman restores only from a folder that has this one of CRIU's names.
	FileName = "inventory.img"
	// nextName is that of a finished one, for the moment before it replaces another.
	nextName = FileName + ".new"
)

// header begins the file, in network order. The manifest ends it.
type header struct {
	Magic          [16]byte
	Format         uint32
	ManifestSum    uint32
	ManifestOffset int64
	ManifestLength int64
}

var magic = [16]byte([]byte("csbx checkpoint\n"))

// Draft is a checkpoint that has no name yet, and so ends with its writer.
type Draft struct{ dir, file *os.File }

// NewDraft starts a checkpoint in a folder, which it makes if need be.
func NewDraft(dir string) (_ *Draft, err error) {
	d := &Draft{}
	if err = os.MkdirAll(dir, 0o700); err == nil {
		d.dir, err = os.Open(dir)
	}
	if err != nil {
		return nil, err
	}
	d.file, err = os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, 0o600)
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = fmt.Errorf("the file system of %s cannot make a file with no name (O_TMPFILE); save to a local disk, and copy %s from there", dir, FileName)
	}
	if err != nil {
		return nil, errors.Join(err, d.dir.Close())
	}
	return d, nil
}

// Close drops the draft, unless it was committed.
func (d *Draft) Close() {
	d.file.Close()
	d.dir.Close()
}

// Write fills the draft. It is done with the files when it returns.
func (d *Draft) Write(ctx context.Context, manifest Manifest, files map[Part]*os.File) error {
	h := header{Magic: magic, Format: Format}
	end, err := d.file.Seek(int64(binary.Size(h)), io.SeekStart)
	if err != nil {
		return err
	}
	manifest.Sections = map[Part]Section{}
	for _, part := range parts {
		if files[part] == nil {
			continue
		}
		section, err := pack(ctx, d.file, end, files[part])
		if err != nil {
			return err
		}
		manifest.Sections[part], end = section, end+section.Length
	}
	text, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	h.ManifestSum, h.ManifestOffset, h.ManifestLength = crc32.Checksum(text, castagnoli), end, int64(len(text))
	if _, err := d.file.Write(text); err != nil {
		return err
	}
	return binary.Write(io.NewOffsetWriter(d.file, 0), binary.BigEndian, h)
}

// Commit puts the draft in place of the folder's checkpoint, in one step that
// outlasts a crash of the host.
func (d *Draft) Commit() error {
	dir := int(d.dir.Fd())
	link := func(name string) error {
		return unix.Linkat(unix.AT_FDCWD, fmt.Sprintf("/proc/self/fd/%d", d.file.Fd()), dir, name, unix.AT_SYMLINK_FOLLOW)
	}
	// The lock keeps two writers from sharing the second name.
	if err := errors.Join(d.file.Sync(), unix.Flock(dir, unix.LOCK_EX)); err != nil {
		return err
	}
	defer func() { _ = unix.Flock(dir, unix.LOCK_UN) }()
	_ = unix.Unlinkat(dir, nextName, 0) // Only a writer that was killed leaves one.
	err := link(FileName)
	if errors.Is(err, fs.ErrExist) {
		if err = link(nextName); err == nil {
			err = unix.Renameat(dir, nextName, dir, FileName)
		}
	}
	if err != nil {
		return &os.PathError{Op: "link", Path: filepath.Join(d.dir.Name(), FileName), Err: err}
	}
	return d.dir.Sync()
}
