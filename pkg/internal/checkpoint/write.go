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
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm"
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

const headerSize = int64(unsafe.Sizeof(header{}))

var magic = [16]byte([]byte("csbx checkpoint\n"))

// Draft is a checkpoint that has no name yet, and so ends with its writer.
type Draft struct {
	dir, unnamed *os.File
	// file is unnamed, or else the newest layer of spool.
	file     *os.File
	spool    *Spool
	sections map[Part]Section
	// end is where the next section goes.
	end int64
}

// NewDraft starts a checkpoint in a folder, which it makes if need be.
func NewDraft(dir string) (_ *Draft, err error) {
	d := &Draft{sections: map[Part]Section{}, end: headerSize}
	if err = os.MkdirAll(dir, 0o700); err == nil {
		d.dir, err = os.Open(dir)
	}
	if err != nil {
		return nil, err
	}
	d.unnamed, err = os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, 0o600)
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = fmt.Errorf("the file system of %s cannot make a file with no name (O_TMPFILE); save to a local disk, and copy %s from there", dir, FileName)
	}
	if err != nil {
		return nil, errors.Join(err, d.dir.Close())
	}
	d.file = d.unnamed
	return d, nil
}

// Close drops the draft, unless it was committed.
func (d *Draft) Close() {
	d.file.Close()
	d.unnamed.Close()
	d.dir.Close()
}

// Add writes a part.
func (d *Draft) Add(ctx context.Context, part Part, file *os.File) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	p := newPacker(d.file, d.end, info.Size())
	if err := p.addFile(ctx, file); err != nil {
		return err
	}
	d.sections[part], err = p.flush()
	d.end += p.Length
	return err
}

func (d *Draft) writeManifest(manifest Manifest) error {
	manifest.Sections = d.sections
	text, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	if len(text) > maxManifest {
		return fmt.Errorf("its settings take over %d KiB; start it with a smaller environment", maxManifest>>10)
	}
	if _, err := d.file.WriteAt(text, d.end); err != nil {
		return err
	}
	return binary.Write(io.NewOffsetWriter(d.file, 0), binary.BigEndian, header{
		Magic: magic, Format: Format, ManifestSum: crc32.Checksum(text, castagnoli()), ManifestOffset: d.end, ManifestLength: int64(len(text)),
	})
}

// Commit ends the draft, and puts it in place of the folder's checkpoint, in one step
// that outlasts a crash of the host.
func (d *Draft) Commit(manifest Manifest) error {
	err := d.writeManifest(manifest)
	if err == nil {
		err = d.file.Sync()
	}
	if err == nil && d.spool != nil {
		err = d.spool.markWhole(d.sections[Memory])
	}
	if err != nil {
		return err
	}
	if err = d.name(d.file); d.spool == nil || !errors.Is(err, unix.EXDEV) {
		return err
	}
	if err := errors.Join(vmm.CopySparse(d.unnamed, d.file), d.unnamed.Sync()); err != nil {
		return err
	}
	return d.name(d.unnamed)
}

func (d *Draft) name(file *os.File) error {
	dir := int(d.dir.Fd())
	link := func(name string) error {
		return unix.Linkat(unix.AT_FDCWD, fmt.Sprintf("/proc/self/fd/%d", file.Fd()), dir, name, unix.AT_SYMLINK_FOLLOW)
	}
	// The lock keeps two writers from sharing the second name.
	if err := unix.Flock(dir, unix.LOCK_EX); err != nil {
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
