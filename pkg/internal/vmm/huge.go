package vmm

import (
	"fmt"
	"os"
)

const hugePageSize = 2 << 20

// writeHuge copies a range to the same place in another file, in writes that
// end where huge pages do. A file system with large folios caches each whole one
// as a huge page, and then a guest that only reads or runs it takes one fault
// for it, and not one for every small page. sendfile writes 64 KiB at a time.
func writeHuge(to, from *os.File, offset, end int64, buffer *[hugePageSize]byte) error {
	for offset < end {
		part := buffer[:min(end-offset, hugePageSize-offset%hugePageSize)]
		if _, err := from.ReadAt(part, offset); err != nil {
			return fmt.Errorf("read %s: %w", from.Name(), err)
		}
		if _, err := to.WriteAt(part, offset); err != nil {
			return err
		}
		offset += int64(len(part))
	}
	return nil
}
