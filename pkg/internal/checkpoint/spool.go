package checkpoint

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/atomicwriter"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
)

// maxLayers is how many a spool gathers before they are merged, at the cost of a copy.
const maxLayers = 4

// Spool is the directory in which a VM's snapshots are kept, for a VMM whose snapshot has
// only the pages that were written since the last. Each is a layer, and hides those before it.
//
// If it can, the newest layer grows into the checkpoint, which is then a hard link to it.
// So no page is written twice, and the next checkpoint needs no other layer.
type Spool struct {
	// Mount is a detached mount of the file to which the VMM is to write one snapshot.
	Mount *os.File

	dir      string
	layer    layer
	recorder *helper.Process
}

// OpenSpool starts a layer. user is the sandbox's, whose lock the caller holds.
func OpenSpool(dir string, user int) (*Spool, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	s := &Spool{dir: dir}
	s.tidy()
	_, newest, err := s.layers()
	if err != nil {
		return nil, err
	}
	s.layer = s.numbered(newest + 1)
	const create = os.O_WRONLY | os.O_CREATE | os.O_EXCL
	ledger, err := os.OpenFile(s.layer.path(ledgerSuffix), create, 0o600)
	if err != nil {
		return nil, err
	}
	defer ledger.Close()
	pages, err := os.OpenFile(s.layer.path(pagesSuffix), create, 0o600)
	if err != nil {
		return nil, err
	}
	defer pages.Close()
	if err := unix.Flock(int(ledger.Fd()), unix.LOCK_EX); err != nil {
		return nil, os.NewSyscallError("flock", err)
	}
	if s.recorder, s.Mount, err = startRecorder(pages, ledger, user); err != nil {
		return nil, err
	}
	return s, nil
}

// Close lets a snapshot that is under way go on, and keeps its pages.
func (s *Spool) Close() {
	s.Mount.Close()
	s.recorder.Close()
	go s.recorder.Wait() //nolint:errcheck // The VMM has told of any failure.
	s.tidy()
}

func (s *Spool) numbered(number int) layer { return layer(filepath.Join(s.dir, strconv.Itoa(number))) }

// layers lists the newest first, and gives its number.
func (s *Spool) layers() (layers []layer, newest int, err error) {
	files, err := os.ReadDir(s.dir)
	var numbers []int
	for _, file := range files {
		if number, err := strconv.Atoi(strings.TrimSuffix(file.Name(), ledgerSuffix)); err == nil {
			numbers, newest = append(numbers, number), max(newest, number)
		}
	}
	for _, number := range slices.Backward(slices.Sorted(slices.Values(numbers))) {
		layers = append(layers, s.numbered(number))
	}
	return layers, newest, err
}

// tidy frees what no later checkpoint needs. After a failure, the next one tries again.
func (s *Spool) tidy() {
	layers, _, _ := s.layers()
	hidden := false
	for _, l := range layers {
		if hidden {
			l.remove()
			continue
		}
		if l.isRecording() {
			continue
		}
		switch c, err := l.read(); {
		case err != nil:
			return
		case c.whole:
			hidden = true
		case c.Size == 0:
			l.remove()
		default:
			_ = os.Truncate(l.path(pagesSuffix), c.Offset+c.Length) // The rest is of a draft that failed.
		}
	}
}

// Seal follows a snapshot that has succeeded, and may move a draft, which must be empty, to its layer.
func (s *Spool) Seal(d *Draft) error {
	s.recorder.Kill()
	c, readErr := s.layer.read()
	layers, _, err := s.layers()
	switch err := cmp.Or(readErr, err); {
	case err != nil:
		return err
	case c.Size == 0:
		return errors.New("the VMM has not written its memory")
	case !onOneMount(s.dir, d.dir.Name()) && len(layers) <= maxLayers:
		return nil
	}
	file, err := os.OpenFile(s.layer.path(pagesSuffix), os.O_RDWR, 0)
	if err == nil {
		d.file, d.end, d.spool = file, c.Offset+c.Length, s
	}
	return err
}

func onOneMount(one, other string) bool {
	var a, b unix.Statx_t
	err := errors.Join(unix.Statx(unix.AT_FDCWD, one, 0, unix.STATX_MNT_ID, &a), unix.Statx(unix.AT_FDCWD, other, 0, unix.STATX_MNT_ID, &b))
	return err == nil && a.Mnt_id == b.Mnt_id && a.Dev_minor == b.Dev_minor
}

// AddMemory lays the layers over base, which is what the VM started from, or nil if it was booted.
func (s *Spool) AddMemory(ctx context.Context, d *Draft, base *os.File) error {
	newest, readErr := s.layer.read()
	layers, _, err := s.layers()
	if err := cmp.Or(readErr, err); err != nil {
		return err
	}
	p := newPacker(d.file, d.end, newest.Size)
	if d.spool != nil {
		newest.hide(p.hidden)
		layers = layers[1:]
	}
	if err := merge(ctx, p, layers, base); errors.Is(err, errDamaged) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("it needs pages from the file of its last checkpoint, which has been written over or is damaged; restart the container")
	} else if err != nil {
		return err
	}
	section, err := p.flush()
	d.sections[Memory], d.end = section, d.end+section.Length
	if d.spool != nil {
		newest.More = &section
		d.sections[Memory] = newest.Section
	}
	return err
}

func merge(ctx context.Context, p *packer, layers []layer, base *os.File) error {
	for _, l := range layers {
		c, err := l.read()
		if err == nil && c.Size != 0 {
			err = addLayer(ctx, p, l, c)
		}
		if err != nil || c.whole {
			return err
		}
		c.hide(p.hidden)
	}
	if base == nil {
		return nil
	}
	return p.addFile(ctx, base)
}

func addLayer(ctx context.Context, p *packer, l layer, c content) error {
	if c.Size != p.Size {
		return fmt.Errorf("the VM's memory has %d bytes, and in an earlier snapshot it had %d", p.Size, c.Size)
	}
	pages, err := os.Open(l.path(pagesSuffix))
	if err != nil {
		return err
	}
	defer pages.Close()
	return c.each(pages, func(at int64, block []byte) error { return cmp.Or(context.Cause(ctx), p.addBlock(at, block)) })
}

// markWhole keeps tidy from the newest layer, and so must come before that is linked. The
// checksums are the spool's own, since the user may then write another checkpoint over it.
func (s *Spool) markWhole(memory Section) error {
	text, _ := json.Marshal(memory) // It has only numbers.
	return atomicwriter.WriteFile(s.layer.path(wholeSuffix), text, 0o600)
}
