package vmm

import (
	"bytes"
	"os"

	"golang.org/x/sys/unix"
)

// holeSize is the least that is worth a hole, since a copy takes system calls for each.
const holeSize = 32 << 10

// DigHoles turns a file's runs of zeros into holes, where its file system can. A fifth of
// what a guest writes as it boots is zeros, and each of QEMU's clones would get a copy.
func DigHoles(path string) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	runs, err := zeroRuns(file)
	for _, run := range runs {
		err := unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, run.Start, run.End-run.Start)
		if err != nil {
			break // The file reads the same without.
		}
	}
	return err
}

func zeroRuns(file *os.File) (runs []Extent, err error) {
	extents, err := Extents(file)
	block, zeros := make([]byte, holeSize), make([]byte, holeSize)
	for _, extent := range extents {
		for at := extent.Start; at+holeSize <= extent.End; at += holeSize {
			if _, err := file.ReadAt(block, at); err != nil {
				return nil, err
			}
			switch last := len(runs) - 1; {
			case !bytes.Equal(block, zeros):
			case last >= 0 && runs[last].End == at:
				runs[last].End += holeSize
			default:
				runs = append(runs, Extent{at, at + holeSize})
			}
		}
	}
	return runs, err
}
