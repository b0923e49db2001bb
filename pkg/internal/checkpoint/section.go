package checkpoint

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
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
	// More has further blocks of the part.
	More *Section `json:"more,omitempty"`
}

const (
	// blockSize is that of a guest's page. Format 1 does not name its own.
	blockSize      = 4 << 10
	formatOneBlock = 32 << 10
	offsetSize     = 8
	bufferSize     = 1 << 20
)

// castagnoli is no variable, since every helper's start would pay for the table.
func castagnoli() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) }

// packer writes a section's blocks, but for those that are hidden.
type packer struct {
	Section
	hidden pageSet
	out    *bufio.Writer
	sum    hash.Hash32
}

// newPacker starts a section at offset, for a part of this size.
func newPacker(to io.WriterAt, offset, size int64) *packer {
	sum := crc32.New(castagnoli())
	out := bufio.NewWriterSize(io.MultiWriter(io.NewOffsetWriter(to, offset), sum), 2*bufferSize)
	return &packer{Section{Offset: offset, Size: size, Block: blockSize}, pageSet{}, out, sum}
}

// flush returns the section as it is so far.
func (p *packer) flush() (Section, error) {
	err := p.out.Flush()
	p.Sum = p.sum.Sum32()
	return p.Section, err
}

var zeros [blockSize]byte

func (p *packer) addBlock(at int64, block []byte) error {
	if bytes.Equal(block, zeros[:]) || p.hidden.has(at) {
		return nil
	}
	p.Length += offsetSize + blockSize
	_, _ = p.out.Write(binary.BigEndian.AppendUint64(p.out.AvailableBuffer(), uint64(at))) // The next write repeats a failure.
	_, err := p.out.Write(block)
	return err
}

func (p *packer) addFile(ctx context.Context, file *os.File) error {
	size, extents, err := blocksOf(file)
	if err != nil {
		return err
	} else if size != p.Size {
		return fmt.Errorf("the VM's memory has %d bytes, and the one that it started from has %d", p.Size, size)
	}
	buffer := make([]byte, bufferSize)
	for _, extent := range extents {
		for at := extent.Start; at < extent.End; {
			chunk := buffer[:min(extent.End-at, bufferSize)]
			n, err := file.ReadAt(chunk, at)
			if errors.Is(err, io.EOF) && at+int64(n) >= p.Size {
				err = nil
			}
			if err := cmp.Or(err, context.Cause(ctx)); err != nil {
				return err
			}
			clear(chunk[n:])
			for block := range slices.Chunk(chunk, blockSize) {
				if err := p.addBlock(at, block); err != nil {
					return err
				}
				at += blockSize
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

// each visits a section's blocks, and then checks them.
func (s Section) each(from io.ReaderAt, visit func(at int64, block []byte) error) error {
	block := cmp.Or(s.Block, formatOneBlock)
	if block < 0 || block > bufferSize {
		return errDamaged
	}
	sum := crc32.New(castagnoli())
	in := bufio.NewReaderSize(io.TeeReader(io.NewSectionReader(from, s.Offset, s.Length), sum), bufferSize)
	record := make([]byte, offsetSize+block)
	for range s.Length / int64(len(record)) {
		if _, err := io.ReadFull(in, record); err != nil {
			return err
		}
		at := int64(binary.BigEndian.Uint64(record))
		if at < 0 || at >= s.Size {
			return errDamaged
		}
		if err := visit(at, record[offsetSize:]); err != nil {
			return err
		}
	}
	if sum.Sum32() != s.Sum {
		return errDamaged
	}
	if s.More == nil {
		return nil
	}
	return s.More.each(from, visit)
}

// unpack checks a section, and writes its blocks to a file unless that is nil.
func (s Section) unpack(from io.ReaderAt, to *os.File) error {
	if to == nil {
		return s.each(from, func(int64, []byte) error { return nil })
	}
	// Blocks that follow each other are written together.
	run, start := make([]byte, 0, bufferSize), int64(0)
	err := s.each(from, func(at int64, block []byte) (err error) {
		if at != start+int64(len(run)) || len(run) >= bufferSize {
			_, err = to.WriteAt(run, start)
			run, start = run[:0], at
		}
		run = append(run, block...)
		return err
	})
	if err != nil {
		return err
	}
	_, err = to.WriteAt(run, start)
	return errors.Join(err, to.Truncate(s.Size))
}
