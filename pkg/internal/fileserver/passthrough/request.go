package passthrough

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/filelock"
	"github.com/csbx/csbx/pkg/internal/fileserver/router"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// replyHeaders is the length of what precedes the body of a reply.
const replyHeaders = fileshare.HeaderSize + 16

// errNoReply says that a request is answered later, or never.
var errNoReply = errors.New("no reply")

// request is one message from the guest. Nothing in it can be trusted.
type request struct {
	fuse.Request
	node *node
	// answered says that the relay has given the reply.
	answered bool

	// A handler sets these to delay its reply: until earlier notifications have
	// taken effect, until the replayer's next command, or until the rates allow for what
	// it has written.
	ordered, parked bool
	due             time.Time
	written         int64
}

// handler appends the body of its reply to the worker's output.
type handler func(*export, *request) error

// with gives handle the structure that starts the request.
func with[In any](handle func(*export, *request, In) error) handler {
	return func(e *export, r *request) error {
		in, err := fuse.Take[In](&r.Body)
		if err != nil {
			return err
		}
		return handle(e, r, in)
	}
}

// withName also gives it the name that ends the request.
func withName[In any](handle func(*export, *request, In, string) error) handler {
	return with(func(e *export, r *request, in In) error {
		name, err := r.Body.LastName()
		if err != nil {
			return err
		}
		return handle(e, r, in, name)
	})
}

// operation says how to answer an opcode.
type operation struct {
	handle handler
	// kind is the type that the request's node must have, if any.
	kind    uint16
	mutates bool
}

var operations = map[fuse.Opcode]operation{
	fuse.OpLookup:      {(*export).lookup, unix.S_IFDIR, false},
	fuse.OpGetattr:     {(*export).getattr, 0, false},
	fuse.OpStatx:       {(*export).statx, 0, false},
	fuse.OpSetattr:     {with((*export).setattr), 0, true},
	fuse.OpStatfs:      {(*export).statfs, 0, false},
	fuse.OpReadlink:    {(*export).readlink, unix.S_IFLNK, false},
	fuse.OpSymlink:     {(*export).symlink, unix.S_IFDIR, true},
	fuse.OpMknod:       {withName((*export).mknod), unix.S_IFDIR, true},
	fuse.OpMkdir:       {withName((*export).mkdir), unix.S_IFDIR, true},
	fuse.OpCreate:      {withName((*export).create), unix.S_IFDIR, true},
	fuse.OpTmpfile:     {with((*export).tmpfile), unix.S_IFDIR, true},
	fuse.OpLink:        {withName((*export).link), unix.S_IFDIR, true},
	fuse.OpUnlink:      {(*export).remove, unix.S_IFDIR, true},
	fuse.OpRmdir:       {(*export).remove, unix.S_IFDIR, true},
	fuse.OpRename:      {(*export).rename, unix.S_IFDIR, true},
	fuse.OpRename2:     {(*export).rename, unix.S_IFDIR, true},
	fuse.OpOpen:        {with((*export).open), unix.S_IFREG, false},
	fuse.OpRead:        {withIO((*export).read), unix.S_IFREG, false},
	fuse.OpWrite:       {withIO((*export).write), unix.S_IFREG, true},
	fuse.OpFallocate:   {with((*export).fallocate), unix.S_IFREG, true},
	fuse.OpLseek:       {with((*export).lseek), unix.S_IFREG, false},
	fuse.OpFsync:       {with((*export).fsync), unix.S_IFREG, false},
	fuse.OpFlush:       {with((*export).flush), unix.S_IFREG, false},
	fuse.OpRelease:     {with((*export).release), unix.S_IFREG, false},
	fuse.OpOpendir:     {(*export).opendir, unix.S_IFDIR, false},
	fuse.OpReleasedir:  {(*export).releasedir, unix.S_IFDIR, false},
	fuse.OpReaddirplus: {withIO((*export).readdir), unix.S_IFDIR, false},
	fuse.OpFsyncdir:    {with((*export).fsync), unix.S_IFDIR, false},
	fuse.OpGetxattr:    {with((*export).getxattr), 0, false},
	fuse.OpListxattr:   {with((*export).listxattr), 0, false},
	fuse.OpSetxattr:    {with((*export).setxattr), 0, true},
	fuse.OpRemovexattr: {(*export).removexattr, 0, true},
	fuse.OpGetlk:       {with((*export).getlk), unix.S_IFREG, false},
	fuse.OpSetlk:       {with((*export).setlk), unix.S_IFREG, false},
	fuse.OpSetlkw:      {with((*export).setlk), unix.S_IFREG, false},
}

func (w *worker) handleRequest(e *export, f fileshare.Frame) {
	parsed, _ := fuse.Parse(f.Payload)
	r := &w.request
	*r = request{Request: parsed, answered: f.Kind == fileshare.KindAnswered}

	start := len(w.out)
	w.out = append(w.out, make([]byte, replyHeaders)...)
	err := w.dispatch(e, r)
	w.trimCache(0)
	if errors.Is(err, unix.ESTALE) && !r.answered {
		w.server.retries.Expect(r.PID)
	}
	if r.answered && !r.due.IsZero() {
		// A blank stands in for the reply, so that the guest gets no further ahead of the rates.
		w.delayed.Add(router.Reply{Due: r.due, Export: f.Export, Written: r.written})
	}
	if errors.Is(err, errNoReply) || r.answered && (err == nil || r.Opcode != fuse.OpSetattr) {
		w.out, w.forecasts = w.out[:start], w.forecasts[:0]
		return
	}
	if err != nil {
		w.out = w.out[:start+replyHeaders]
	}
	kind := fileshare.KindMessage
	if r.ordered {
		kind = fileshare.KindOrdered
	}
	putReplyHeaders(w.out[start:], kind, f.Export, r.Unique, err)
	if r.parked {
		e.replay.parked = append(e.replay.parked, bytes.Clone(w.out[start:]))
		w.out = w.out[:start]
	} else if !r.answered && (!r.due.IsZero() || r.ordered && len(w.notices) > 0) {
		w.delayed.Add(router.Reply{Due: r.due, Frame: bytes.Clone(w.out[start:]), Export: f.Export, Written: r.written})
		w.out = w.out[:start]
	}
	w.out, w.forecasts = slices.Insert(w.out, start, w.forecasts...), w.forecasts[:0]
}

func (w *worker) dispatch(e *export, r *request) error {
	exists := e != nil && !e.released.Load()
	mounted := exists && e.mounted
	switch r.Opcode {
	case fuse.OpForget, fuse.OpBatchForget:
		if mounted {
			e.forget(r)
		}
		return errNoReply
	case fuse.OpInterrupt:
		if unique, err := fuse.Take[uint64](&r.Body); err == nil && e != nil {
			// Other requests than those for locks run to their end.
			w.waiters.Cancel(func(waiter *filelock.Waiter) bool { return waiter.Export == e.id && waiter.Unique == unique }, unix.EINTR)
		}
		return errNoReply
	case fuse.OpInit:
		if exists {
			return e.init(r)
		}
	}
	if !mounted {
		return unix.ESTALE
	}
	op, ok := operations[r.Opcode]
	if !ok {
		return unix.ENOSYS
	}
	switch {
	case r.answered && r.Opcode != fuse.OpOpen && r.Opcode != fuse.OpRelease && r.Opcode != fuse.OpSetattr:
		return nil // Any other could be one to park.
	case r.Node == fuse.RootID || r.Node&virtualBit != 0:
		return e.virtualDir(r)
	case r.Node&placeholderBit != 0:
		return e.replay.placeholder(r)
	}
	var err error
	if r.node, err = e.nodeOfKind(r.Node, op.kind); err != nil {
		return err
	}
	if r.Opcode == fuse.OpLookup && r.node.tops > 0 && (place{r.node, strings.TrimSuffix(string(r.Body), "\x00")}).isReserved() {
		return e.replyVirtual(reservedID)
	}
	// The replayer has no handle to write with, but may set off another's write-back.
	if e.replay.isReplayer(r) && r.Opcode != fuse.OpWrite {
		return e.replay.simulate(r, op)
	}
	if op.mutates && r.node.tree.readOnly {
		return unix.EROFS
	}
	if op.mutates || r.Opcode == fuse.OpRelease && r.node.writers > 0 {
		w.watcher.inotify.Hush()
	}
	r.pace(r.node.payer(), 0, r.operations(op))
	e.endForecasts(r)
	if err = op.handle(e, r); err == nil && op.mutates && op.kind == unix.S_IFDIR {
		r.forecastDir(r.node)
	}
	return err
}

// nodeOfKind returns a node that the guest has looked up. Kind 0 is any.
func (e *export) nodeOfKind(id uint64, kind uint16) (*node, error) {
	n := e.nodes[id]
	switch {
	case n == nil:
		return nil, unix.ESTALE
	case kind == 0 || kind == n.kind:
		return n, nil
	case kind == unix.S_IFDIR:
		return nil, unix.ENOTDIR
	}
	return nil, unix.EINVAL
}

func putReplyHeaders(frame []byte, kind fileshare.Kind, id fileshare.ExportID, unique uint64, err error) {
	header := fuse.OutHeader{Len: uint32(len(frame) - fileshare.HeaderSize), Unique: unique}
	if err != nil {
		errno, ok := errors.AsType[unix.Errno](err)
		if !ok {
			errno = unix.EIO
		}
		header.Error = -int32(errno)
	}
	fileshare.PutHeader(frame, kind, id)
	fuse.Append(frame[:fileshare.HeaderSize], header)
}

// replyLater answers a parked request with no body.
func (e *export) replyLater(kind fileshare.Kind, unique uint64, err error) {
	frame := make([]byte, replyHeaders)
	putReplyHeaders(frame, kind, e.id, unique, err)
	e.delayed.Add(router.Reply{Frame: frame, Export: e.id})
}

// reply appends v to the reply being built.
func reply[T any](e *export, v T) error {
	e.out = fuse.Append(e.out, v)
	return nil
}
