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

// CopySparse copies a file, and keeps its holes: most of a guest's memory has
// never been touched.
func CopySparse(to, from *os.File) error {
	info, err := from.Stat()
	if err != nil {
		return err
	}
	if err := to.Truncate(info.Size()); err != nil {
		return err
	}
	for offset := int64(0); ; {
		offset, err = from.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err != nil {
			return err
		}
		end, err := from.Seek(offset, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		if err := send(to, from, offset, end); err != nil {
			return err
		}
		offset = end
	}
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
