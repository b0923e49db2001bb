package passthrough

import (
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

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
	if err := r.node.checkPublic(unix.S_IROTH); err != nil {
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
		if in.Offset+int64(done) == r.node.size {
			r.forecastRead(r.node)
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
	if err := n.disarmContent(); err != nil {
		return err
	}
	// The guest's idea of where the file ends may be behind the host's.
	appending := in.OpenFlags&unix.O_APPEND != 0 && in.IOFlags&fuse.WriteCache == 0
	flags, mode := 0, n.mode
	if appending {
		flags = unix.RWF_APPEND
	}
	var written int
	err = r.paying(n.writingTo(fd, in.Offset, size, appending), func() (err error) {
		written, err = unix.Pwritev2(fd, [][]byte{r.Body}, in.Offset, flags)
		return err
	}, n)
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
	} else if after.Mode != mode {
		n.invalidate(false) // the write cleared a setuid bit
	}
	// The host's cache joins a write to the one that it continues.
	var operations int64
	if !appending && in.Offset != n.nextWrite || in.OpenFlags&unix.O_DIRECT != 0 {
		operations = 1
	}
	n.nextWrite = in.Offset + int64(written)
	r.pace(n.payer(), int64(written), operations)
	r.forecastNew(n, &after)
	return reply(e, fuse.Count{N: uint32(written)})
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
	if err := n.disarmContent(); err != nil {
		return err
	}
	mode := n.mode
	if err := r.paying(growthTo(size), func() error { return unix.Ftruncate(fd, size) }, n); err != nil {
		return err
	}
	n.nextWrite = size
	return n.settleContent(mode)
}

// settleContent is settle for a change of data, which may have cleared a setuid bit of mode.
func (n *node) settleContent(mode uint16) error {
	after, err := n.settle(true)
	if err == nil && after.Mode != mode {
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
	n := r.node
	n.watchContent()
	if err := n.disarmContent(); err != nil {
		return err
	}
	mode, growth := n.mode, filling(fd, in.Offset, in.Offset+in.Length, in.Mode&unix.FALLOC_FL_KEEP_SIZE == 0)
	if in.Mode&unix.FALLOC_FL_PUNCH_HOLE != 0 {
		growth = noGrowth
	}
	if err := r.paying(growth, func() error { return unix.Fallocate(fd, in.Mode, in.Offset, in.Length) }, n); err != nil {
		return err
	}
	return n.settleContent(mode)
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
	unique, session, due := r.Unique, e.session, r.due
	e.syncJobs++
	go func() {
		err := sync(fd)
		closeFD(fd)
		time.Sleep(time.Until(due))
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
