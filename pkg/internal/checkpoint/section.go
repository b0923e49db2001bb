package checkpoint

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"

	"github.com/csbx/csbx/pkg/internal/vmm"
)

// Section says where a part lies. Most of a VM's memory and disk is zeros, and
// engines pass a checkpoint through tar, which would fill a file's holes. So a
// section is a list of the other blocks, each after its offset, in any order.
type Section struct {
	Offset int64  `json:"offset"`
	Length int64  `json:"length"`
	Sum    uint32 `json:"sum"`
	// Size is that of the part itself, and Block that of its blocks.
	Size  int64 `json:"size"`
	Block int64 `json:"block,omitempty"`
}

const (
	// blockSize is that of a guest's page. Format 1 does not name its own.
	blockSize      = 4 << 10
	formatOneBlock = 32 << 10
	offsetSize     = 8
	bufferSize     = 1 << 20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// packer writes a section's blocks.
type packer struct {
	Section
	out    *bufio.Writer
	buffer []byte
}

// pack appends a file to a checkpoint whose end is at offset. Unless base is nil, it
// has the content of the file's holes.
func pack(ctx context.Context, to io.Writer, offset int64, file, base *os.File) (Section, error) {
	size, blocks, err := blocksOf(file)
	if err != nil {
		return Section{}, err
	}
	sum := crc32.New(castagnoli)
	p := packer{Section{Offset: offset, Size: size, Block: blockSize}, bufio.NewWriterSize(io.MultiWriter(to, sum), bufferSize), make([]byte, bufferSize)}
	if err = p.add(ctx, file, blocks); err == nil && base != nil {
		err = p.addBase(ctx, base, blocks)
	}
	if err == nil {
		err = p.out.Flush()
	}
	p.Sum = sum.Sum32()
	return p.Section, err
}

func (p *packer) addBase(ctx context.Context, base *os.File, hidden []vmm.Extent) error {
	size, blocks, err := blocksOf(base)
	if err != nil {
		return err
	}
	if size != p.Size {
		return fmt.Errorf("the VM's memory has %d bytes, and the one that it started from has %d", p.Size, size)
	}
	return p.add(ctx, base, without(blocks, hidden))
}

func (p *packer) add(ctx context.Context, from *os.File, extents []vmm.Extent) error {
	var zeros [blockSize]byte
	var offset [offsetSize]byte
	for _, extent := range extents {
		for at := extent.Start; at < extent.End; {
			chunk := p.buffer[:min(extent.End-at, bufferSize)]
			n, err := from.ReadAt(chunk, at)
			if errors.Is(err, io.EOF) && at+int64(n) >= p.Size {
				err = nil
			}
			if err := cmp.Or(err, context.Cause(ctx)); err != nil {
				return err
			}
			clear(chunk[n:])
			for block := range slices.Chunk(chunk, blockSize) {
				binary.BigEndian.PutUint64(offset[:], uint64(at))
				if at += blockSize; bytes.Equal(block, zeros[:]) {
					continue
				}
				_, _ = p.out.Write(offset[:]) // The next write repeats a failure.
				if _, err := p.out.Write(block); err != nil {
					return err
				}
				p.Length += offsetSize + blockSize
			}
		}
	}
	return nil
}

// blocksOf returns a file's size, and its extents in whole blocks.
func blocksOf(file *os.File) (size int64, blocks []vmm.Extent, err error) {
	info, statErr := file.Stat()
	extents, err := vmm.Extents(file)
	if err := cmp.Or(statErr, err); err != nil {
		return 0, nil, err
	}
	var end int64
	for _, extent := range extents {
		start := max(end, extent.Start/blockSize*blockSize)
		end = (extent.End + blockSize - 1) / blockSize * blockSize
		blocks = append(blocks, vmm.Extent{Start: start, End: end})
	}
	return info.Size(), blocks, nil
}

// without returns the parts of extents that are not in hidden. Both are in order.
func without(extents, hidden []vmm.Extent) (rest []vmm.Extent) {
	for _, extent := range extents {
		for ; len(hidden) > 0 && hidden[0].Start < extent.End; hidden = hidden[1:] {
			if extent.Start < hidden[0].Start {
				rest = append(rest, vmm.Extent{Start: extent.Start, End: hidden[0].Start})
			}
			if extent.Start = max(extent.Start, hidden[0].End); extent.Start > extent.End {
				break // It may hide a part of the next one too.
			}
		}
		if extent.Start < extent.End {
			rest = append(rest, extent)
		}
	}
	return rest
}

// unpack checks a section, and writes its blocks to a file unless that is nil.
func (s Section) unpack(from io.ReaderAt, to *os.File) error {
	block := cmp.Or(s.Block, formatOneBlock)
	if block < 0 || block > bufferSize {
		return errDamaged
	}
	sum := crc32.New(castagnoli)
	in := bufio.NewReaderSize(io.TeeReader(io.NewSectionReader(from, s.Offset, s.Length), sum), bufferSize)
	// Blocks that follow each other are written together.
	record, run, start := make([]byte, offsetSize+block), make([]byte, 0, bufferSize), int64(0)
	flush := func() (err error) {
		if to != nil {
			_, err = to.WriteAt(run, start)
		}
		return err
	}
	for range s.Length / int64(len(record)) {
		if _, err := io.ReadFull(in, record); err != nil {
			return err
		}
		at := int64(binary.BigEndian.Uint64(record))
		if at < 0 || at >= s.Size {
			return errDamaged
		}
		if at != start+int64(len(run)) || len(run) >= bufferSize {
			if err := flush(); err != nil {
				return err
			}
			run, start = run[:0], at
		}
		run = append(run, record[offsetSize:]...)
	}
	if sum.Sum32() != s.Sum {
		return errDamaged
	}
	if to == nil {
		return nil
	}
	return errors.Join(flush(), to.Truncate(s.Size))
}
