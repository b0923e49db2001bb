package passthrough

import (
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// replyWith lets fill put up to size bytes straight into the reply.
func (e *export) replyWith(size int, fill func([]byte) (int, error)) error {
	start := len(e.out)
	e.out = slices.Grow(e.out, size)
	n, err := fill(e.out[start : start+size])
	if err == nil {
		e.out = e.out[:start+n]
	}
	return err
}

// withIO is [with] for a read, a write or a listing.
func withIO(handle func(*export, *request, fuse.IOIn) error) handler {
	return with(func(e *export, r *request, in fuse.IOIn) error {
		if in.Size > fileshare.MaxData || in.Offset < 0 {
			return unix.EINVAL
		}
		return handle(e, r, in)
	})
}

func (e *export) read(r *request, in fuse.IOIn) error {
	fd, err := r.file(in.Handle, reading)
	if err != nil {
		return err
	}
	r.node.watchContent()
	r.node.shareData()
	// The guest takes a short read for the end of the file.
	return e.replyWith(int(in.Size), func(b []byte) (done int, err error) {
		for n := -1; n != 0 && done < len(b); done += n {
			if n, err = unix.Pread(fd, b[done:], in.Offset+int64(done)); err != nil {
				return 0, err
			}
		}
		return done, nil
	})
}

func (e *export) write(r *request, in fuse.IOIn) error {
	size := int64(in.Size)
	if int64(len(r.Body)) != size || in.Offset > math.MaxInt64-size {
		return unix.EINVAL
	}
	n := r.node
	fd, err := r.file(in.Handle, writing)
	if err != nil {
		return err
	}
	n.watchContent()
	before, err := statAt(fd, "")
	if err != nil {
		return err
	}
	// The guest's idea of where the file ends may be behind the host's.
	appending := in.OpenFlags&unix.O_APPEND != 0 && in.IOFlags&fuse.WriteCache == 0
	flags, cost := unix.RWF_APPEND, size
	if !appending {
		flags, cost = 0, max(size, in.Offset+size-int64(before.Size))
	}
	// How often a mapping is written back is not the program's doing.
	if in.IOFlags&fuse.WriteCache != 0 && isAllocated(fd, in.Offset, size) {
		cost = 0
	}
	var written int
	err = r.paying(cost, func() (err error) {
		written, err = unix.Pwritev2(fd, [][]byte{r.Body}, in.Offset, flags)
		return err
	})
	if err != nil {
		return err
	}
	n.shareData()
	after, err := n.settle(written > 0)
	if err != nil {
		return err
	}
	if appending && int64(after.Size) != in.Offset+int64(written) {
		n.attrsCached, n.dataCached = true, true
		n.invalidate(true)
	} else if after.Mode != before.Mode {
		n.invalidate(false) // the write cleared a setuid bit
	}
	n.tree.payer.Load().ChargeBlocks(cost, size, int64(after.Blocks-before.Blocks)*512)
	r.due, r.written = n.tree.payer.Load().Pace(int64(written)), int64(written)
	return reply(e, fuse.Count{N: uint32(written)})
}

func isAllocated(fd int, offset, size int64) bool {
	hole, err := unix.Seek(fd, offset, unix.SEEK_HOLE)
	return err == nil && hole >= offset+size
}

// requestWriteBack has the guest write its shared mappings to the host, as its
// kernel would only after half a minute.
func (w *worker) requestWriteBack() {
	for _, e := range w.connected {
		if e.mappable > 0 && e.revision > saved.FirstRevision {
			w.notices = fileshare.Frame{Kind: fileshare.KindWriteBack, Export: e.id}.Append(w.notices)
			w.deferred.schedule()
		}
	}
}

func (n *node) truncate(r *request, size int64) error {
	fd, err := n.descriptor(writing)
	if err != nil {
		return err
	}
	if size < 0 {
		return unix.EINVAL
	}
	n.watchContent()
	before, err := statAt(fd, "")
	if err != nil {
		return err
	}
	err = r.paying(max(size-int64(before.Size), 0), func() error { return unix.Ftruncate(fd, size) })
	if err != nil {
		return err
	}
	after, err := n.settle(true)
	if err == nil && after.Mode != before.Mode {
		n.invalidate(false)
	}
	return err
}

func (e *export) fallocate(r *request, in fuse.FallocateIn) error {
	if in.Mode&^(unix.FALLOC_FL_KEEP_SIZE|unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) != 0 {
		return unix.EOPNOTSUPP
	}
	if in.Offset < 0 || in.Length <= 0 || in.Offset > math.MaxInt64-in.Length {
		return unix.EINVAL
	}
	fd, err := r.file(in.Handle, writing)
	if err != nil {
		return err
	}
	r.node.watchContent()
	// A call that fails for lack of space keeps what it has allocated, so there
	// is no refund.
	if in.Mode&unix.FALLOC_FL_PUNCH_HOLE == 0 {
		cost := max(in.Length, in.Offset+in.Length-r.node.size, budget.BlockSize)
		if err := r.paying(cost, func() error { return nil }); err != nil {
			return err
		}
	}
	if err := unix.Fallocate(fd, in.Mode, in.Offset, in.Length); err != nil {
		return err
	}
	mode := r.node.mode
	after, err := r.node.settle(true)
	if err == nil && after.Mode != mode {
		r.node.invalidate(false)
	}
	return err
}

func (e *export) lseek(r *request, in fuse.LseekIn) error {
	if in.Whence != unix.SEEK_DATA && in.Whence != unix.SEEK_HOLE {
		return unix.EINVAL
	}
	fd, err := r.file(in.Handle, reading)
	if err != nil {
		return err
	}
	offset, err := unix.Seek(fd, in.Offset, int(in.Whence))
	if err != nil {
		return err
	}
	return reply(e, offset)
}

func (e *export) fsync(r *request, in fuse.FsyncIn) error {
	fd, err := r.file(in.Handle, reading)
	if err != nil {
		return err
	}
	if fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return err
	}
	sync := unix.Fsync
	if in.Flags&fuse.FsyncData != 0 {
		sync = unix.Fdatasync
	}
	unique, session := r.Unique, e.session
	e.syncJobs++
	go func() {
		err := sync(fd)
		closeFD(fd)
		e.mu.Lock()
		defer e.mu.Unlock()
		e.syncJobs--
		if e.session == session || !e.mounted {
			e.replyLater(fileshare.KindMessage, unique, err)
		}
		e.queue.Wake()
	}()
	return errNoReply
}
