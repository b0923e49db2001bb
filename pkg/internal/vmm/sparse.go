package vmm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// SaveSparse is [CopySparse] to a new file.
func SaveSparse(path string, from *os.File) error {
	to, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(CopySparse(to, from), to.Close())
}

// Extent is a range of a file's bytes.
type Extent struct{ Start, End int64 }

// Extents lists, in order, the parts of a file that are not holes.
func Extents(file *os.File) (extents []Extent, err error) {
	for next := (Extent{}); ; extents = append(extents, next) {
		next.Start, err = file.Seek(next.End, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return extents, nil
		}
		if err == nil {
			next.End, err = file.Seek(next.Start, unix.SEEK_HOLE)
		}
		if err != nil {
			return nil, err
		}
	}
}

// CopySparse copies a file, and keeps its holes: most of a guest's memory has
// never been touched.
func CopySparse(to, from *os.File) error {
	info, statErr := from.Stat()
	extents, err := Extents(from)
	if err := errors.Join(statErr, err); err != nil {
		return err
	}
	for _, extent := range extents {
		if err := send(to, from, extent.Start, extent.End); err != nil {
			return err
		}
	}
	return to.Truncate(info.Size())
}

func send(to, from *os.File, offset, end int64) error {
	if _, err := to.Seek(offset, unix.SEEK_SET); err != nil {
		return err
	}
	for offset < end {
		n, err := unix.Sendfile(int(to.Fd()), int(from.Fd()), &offset, int(end-offset))
		if err != nil && !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("copy %s to %s: %w", from.Name(), to.Name(), err)
		}
		if n == 0 {
			return fmt.Errorf("copy %s: it was cut short", from.Name())
		}
	}
	return nil
}
