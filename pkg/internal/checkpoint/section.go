package checkpoint

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Section says where a part lies. Most of a VM's memory and disk is zeros, and
// engines pass a checkpoint through tar, which would fill a file's holes. So a
// section is a list of the other blocks, each after its offset.
type Section struct {
	Offset int64  `json:"offset"`
	Length int64  `json:"length"`
	Sum    uint32 `json:"sum"`
	// Size is that of the part itself.
	Size int64 `json:"size"`
}

const (
	blockSize  = 32 << 10
	offsetSize = 8
	bufferSize = 1 << 20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// pack appends a file to a checkpoint whose end is at offset.
func pack(ctx context.Context, to io.Writer, offset int64, from *os.File) (Section, error) {
	info, err := from.Stat()
	if err != nil {
		return Section{}, err
	}
	section, sum := Section{Offset: offset, Size: info.Size()}, crc32.New(castagnoli)
	out := bufio.NewWriterSize(io.MultiWriter(to, sum), bufferSize)
	record, zeros := make([]byte, offsetSize+blockSize), make([]byte, blockSize)
	block := record[offsetSize:]
	for at := int64(0); at < section.Size; at += blockSize {
		data, err := from.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			break
		}
		if err := errors.Join(err, context.Cause(ctx)); err != nil {
			return section, err
		}
		at = data - data%blockSize
		n, err := from.ReadAt(block, at)
		if err != nil && !errors.Is(err, io.EOF) {
			return section, err
		}
		if clear(block[n:]); bytes.Equal(block, zeros) {
			continue
		}
		binary.BigEndian.PutUint64(record, uint64(at))
		if _, err := out.Write(record); err != nil {
			return section, err
		}
		section.Length += int64(len(record))
	}
	err = out.Flush()
	section.Sum = sum.Sum32()
	return section, err
}

// unpack checks a section, and writes its blocks to a file unless that is nil.
func (s Section) unpack(from io.ReaderAt, to *os.File) error {
	sum := crc32.New(castagnoli)
	in := bufio.NewReaderSize(io.TeeReader(io.NewSectionReader(from, s.Offset, s.Length), sum), bufferSize)
	record := make([]byte, offsetSize+blockSize)
	for range s.Length / int64(len(record)) {
		if _, err := io.ReadFull(in, record); err != nil {
			return err
		}
		at := int64(binary.BigEndian.Uint64(record))
		if at < 0 || at >= s.Size {
			return errDamaged
		}
		if to != nil {
			if _, err := to.WriteAt(record[offsetSize:], at); err != nil {
				return err
			}
		}
	}
	if sum.Sum32() != s.Sum {
		return errDamaged
	}
	if to == nil {
		return nil
	}
	return to.Truncate(s.Size)
}
