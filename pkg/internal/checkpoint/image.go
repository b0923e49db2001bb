package checkpoint

import (
	"bytes"
	"crypto/sha256"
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

	"github.com/csbx/csbx/pkg/internal/vmm/template"
)

const maxManifest = 1 << 20

var (
	errDamaged  = errors.New("it is damaged: a checksum does not match; copy it again, or make a new one")
	errCutShort = errors.New("it is cut short; copy it again, or make a new one")
)

// Image is an open checkpoint, whose manifest has been checked.
type Image struct {
	Manifest
	file *os.File
	// digest is the same for copies of one checkpoint, and for no others.
	digest [sha256.Size]byte

	// Unpack sets the rest.
	store       string
	shared, own template.Held
}

// Open opens the checkpoint in a folder.
func Open(dir string) (*Image, error) {
	path, err := filepath.Abs(filepath.Join(dir, FileName))
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no checkpoint in %s; name the directory that holds %s", dir, FileName)
	}
	if err != nil {
		return nil, err
	}
	image := &Image{file: file}
	if err := image.readManifest(); err != nil {
		return nil, errors.Join(image.refuse(err), file.Close())
	}
	return image, nil
}

// Close closes the file, and ends the directory that [Image.Unpack] returned.
func (i *Image) Close() {
	i.file.Close()
	i.shared.Close()
	if i.own.Close(); i.store != "" {
		Sweep(i.store)
	}
}

// CheckOwner refuses a file that another than root could have written, for a caller that
// takes paths of the host from it.
func (i *Image) CheckOwner() error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(i.file.Fd()), &stat); err != nil {
		return i.refuse(err)
	}
	if stat.Uid != 0 || stat.Mode&0o022 != 0 {
		return i.refuse(errors.New("it names host paths to share, and users other than root can write to it; if you trust it, make it root's alone"))
	}
	return nil
}

func (i *Image) refuse(reason error) error {
	return fmt.Errorf("the checkpoint %s cannot be used: %w", i.file.Name(), reason)
}

func (i *Image) readManifest() error {
	var h header
	begins := make([]byte, len(magic))
	n, _ := i.file.ReadAt(begins, 0) // The next read meets the same failure.
	switch err := binary.Read(i.file, binary.BigEndian, &h); {
	case !bytes.HasPrefix(magic[:], begins[:n]):
		return errors.New("it is not one of csbx's; restore it with the runtime that made it")
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errCutShort
	case err != nil:
		return err
	case h.Format > Format:
		return fmt.Errorf("it has format %d, and this csbx reads up to %d; use the newer csbx that made it", h.Format, Format)
	case h.Format < 1 || h.ManifestOffset < 0 || h.ManifestLength < 0 || h.ManifestLength > maxManifest:
		return errDamaged
	}
	text := make([]byte, h.ManifestLength)
	if _, err := i.file.ReadAt(text, h.ManifestOffset); errors.Is(err, io.EOF) {
		return errCutShort
	} else if err != nil {
		return err
	}
	if crc32.Checksum(text, castagnoli()) != h.ManifestSum || json.Unmarshal(text, &i.Manifest) != nil {
		return errDamaged
	}
	for _, part := range parts {
		_, has := i.Sections[part]
		if needs := part != Disk || i.Machine.Disk != nil || i.Machine.Modules != ""; has != needs && part != Stdio && part != Written {
			return errDamaged
		}
	}
	i.digest = sha256.Sum256(text)
	return nil
}

// unpack checks every part, and writes them to a folder unless that is "".
func (i *Image) unpack(dir string) error {
	for _, part := range parts {
		section, ok := i.Sections[part]
		if !ok {
			continue
		}
		var to *os.File
		if dir != "" {
			var err error
			// The VMM's user must read them, and only root can enter the folder.
			if to, err = os.Create(filepath.Join(dir, string(part))); err != nil {
				return err
			}
			defer to.Close()
			if err := to.Chmod(0o444); err != nil {
				return err
			}
		}
		if err := section.unpack(i.file, to); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return i.refuse(errCutShort)
		} else if err != nil {
			return i.refuse(err)
		}
	}
	return nil
}
