package checkpoint

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// layer holds the pages of one snapshot. It is the path of these files, less their suffixes.
type layer string

const (
	// pagesSuffix has a section, where a checkpoint's first one would be.
	pagesSuffix = ".pages"
	// ledgerSuffix has an [entry] for each write. It is locked while its recorder lives.
	ledgerSuffix = ".ledger"
	// wholeSuffix is there once the pages' file has become a checkpoint, and has the [Section] of its memory.
	wholeSuffix = ".whole"
)

// entry tells of pages that the VMM wrote, zeros too, and of the section as it was then.
type entry struct {
	Start, End   int64
	Size, Length int64
	Sum          uint32
}

// content is what a layer has. Its Size is 0 if that is nothing.
type content struct {
	Section
	entries []entry
	// whole says that it has all of the VM's memory.
	whole bool
}

func (l layer) path(suffix string) string { return string(l) + suffix }

func (l layer) read() (c content, err error) {
	if text, err := os.ReadFile(l.path(wholeSuffix)); err == nil {
		c.whole, err = true, json.Unmarshal(text, &c.Section)
		return c, err
	} else if !errors.Is(err, fs.ErrNotExist) {
		return c, err
	}
	ledger, err := os.ReadFile(l.path(ledgerSuffix))
	if err != nil {
		return c, err
	}
	c.entries = make([]entry, len(ledger)/binary.Size(entry{}))
	if _, err := binary.Decode(ledger, binary.BigEndian, c.entries); err != nil || len(c.entries) == 0 {
		return c, err
	}
	last := c.entries[len(c.entries)-1]
	if slices.ContainsFunc(c.entries, func(e entry) bool {
		return e.Size <= 0 || e.Size != last.Size || e.Start < 0 || e.End < e.Start || e.End-e.Start > maxWrite
	}) {
		return c, errDamaged
	}
	c.Section = Section{Offset: headerSize, Length: last.Length, Sum: last.Sum, Size: last.Size, Block: blockSize}
	return c, nil
}

// hide adds the pages that it has to a set.
func (c content) hide(set pageSet) {
	for _, e := range c.entries {
		for at := e.Start; at < e.End; at += blockSize {
			set.add(at)
		}
	}
}

// isRecording also says so of a layer of which it cannot tell.
func (l layer) isRecording() bool {
	ledger, err := os.Open(l.path(ledgerSuffix))
	if err != nil {
		return true
	}
	defer ledger.Close()
	return unix.Flock(int(ledger.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil
}

// remove takes the ledger last, by which a layer is found.
func (l layer) remove() {
	for _, suffix := range []string{pagesSuffix, wholeSuffix, ledgerSuffix} {
		if err := os.Remove(l.path(suffix)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return
		}
	}
}

// pageSet has a bit for each page, and takes room only near those that it holds.
type pageSet map[int64]uint64

func (s pageSet) add(at int64)      { s[at/blockSize/64] |= 1 << (at / blockSize % 64) }
func (s pageSet) has(at int64) bool { return s[at/blockSize/64]&(1<<(at/blockSize%64)) != 0 }
