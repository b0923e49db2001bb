// Package router moves frames between an untrusted guest's stream and the queues
// of the workers that answer them. It bounds what is queued, echoes the guest's
// barriers, and keeps a worker that hangs from holding up the others.
package router

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// Router serves one guest, over one stream after another.
type Router struct {
	// sendMu guards the stream. While that is nil, senders wait for attached.
	sendMu   sync.Mutex
	stream   *stream
	attached sync.Cond
	// detach is the barrier with which the guest has ended its stream, if it has.
	detach atomic.Pointer[Barrier]

	// mu guards what follows, and each queue. It is never held while waiting for
	// the guest or for a worker.
	mu sync.Mutex
	// queues starts with the one for frames that have no route.
	queues []*Queue
	routes map[fileshare.ExportID]*Queue
	// queued is the weight of all queues, and drained is signalled when it falls.
	queued  int
	drained sync.Cond
}

// New returns a router, and the queue that gets the frames of unknown exports.
func New() (*Router, *Queue) {
	r := &Router{routes: map[fileshare.ExportID]*Queue{}}
	r.drained.L, r.attached.L = &r.mu, &r.sendMu
	return r, r.NewQueue()
}

// Route sends an export's frames to a queue, or with nil makes the export unknown.
func (r *Router) Route(id fileshare.ExportID, to *Queue) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.routes[id] = to; to == nil {
		delete(r.routes, id)
	}
}

// DetachedAt returns when the guest detached. It fails unless the guest has done
// so, with a reply to each of its requests.
func (r *Router) DetachedAt() (time.Time, error) {
	switch b := r.detach.Load(); {
	case b == nil:
		return time.Time{}, errors.New("the guest has not detached")
	case b.Unanswered.Load():
		return time.Time{}, errors.New("a request to a shared file system is still unanswered; try again")
	default:
		return b.raised, nil
	}
}

// ErrDetached says that the guest has ended its stream, and will come back on
// another.
var ErrDetached = errors.New("the guest has detached")

// Serve answers the guest until it closes the stream, breaks the framing or
// detaches. Only after the last can it be called again.
func (r *Router) Serve(fd int) error {
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err := errors.Join(err, unix.SetNonblock(fd, true)); err != nil {
		return fmt.Errorf("serve the guest: %w", err)
	}
	s := &stream{fd: fd}
	r.attach(s)
	received, hungUp := r.receive(s), make(chan error, 1)
	// While the queues are full, no read would learn that the guest has gone.
	go func() { hungUp <- awaitHangUp(fd, stop) }()
	select {
	case err = <-received:
	case err = <-hungUp:
	}
	if errors.Is(err, ErrDetached) {
		_, _ = unix.Write(stop, binary.NativeEndian.AppendUint64(nil, 1)) // It cannot be full.
		<-hungUp                                                          //nolint:errcheck // It has only been told to stop.
		_ = unix.Close(stop)
		r.endStream()
		return err
	}
	if err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET) {
		return nil
	}
	return fmt.Errorf("serve the guest: %w", err)
}

func (r *Router) attach(s *stream) {
	r.sendMu.Lock()
	r.stream = s
	r.attached.Broadcast()
	r.sendMu.Unlock()

	r.detach.Store(nil)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range r.queues {
		q.Wake()
	}
}

// endStream echoes the guest's last frame, once every worker has reached it.
func (r *Router) endStream() {
	b := r.detach.Load()
	<-b.passed
	r.sendMu.Lock()
	defer r.sendMu.Unlock()
	r.stream.write(b.frame.Append(nil))
	_ = unix.Close(r.stream.fd)
	r.stream = nil
}

func awaitHangUp(fd, stop int) error {
	for {
		if _, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd)}, {Fd: int32(stop), Events: unix.POLLIN}}, nil, nil); err != unix.EINTR {
			return err
		}
	}
}

// checkFrame fails for a frame that is too broken to be answered.
func checkFrame(f fileshare.Frame) error {
	switch f.Kind {
	case fileshare.KindMessage, fileshare.KindAnswered:
		if _, ok := fuse.Parse(f.Payload); !ok {
			return errors.New("a request's length does not match its frame")
		}
	case fileshare.KindSync, fileshare.KindFlush, fileshare.KindDetach:
		if len(f.Payload) != fileshare.TokenSize {
			return fmt.Errorf("token of %d bytes", len(f.Payload))
		}
	case fileshare.KindUnmounted:
	default:
		return fmt.Errorf("frame of unknown kind %d", f.Kind)
	}
	return nil
}

// stampSize is the length of a frame that holds the host's time.
const stampSize = fileshare.HeaderSize + 8

// NewBatch empties a buffer, for frames to be appended to it and given to [Queue.Send].
func NewBatch(buffer []byte) []byte { return append(buffer[:0], make([]byte, stampSize)...) }

// send writes a batch, after the host's time. No file that it describes was changed
// later than that.
func (r *Router) send(frames []byte) {
	if len(frames) == stampSize {
		return
	}
	r.sendMu.Lock()
	defer r.sendMu.Unlock()
	for r.stream == nil {
		r.attached.Wait()
	}
	fileshare.PutHeader(frames[:stampSize], fileshare.KindTime, 0)
	binary.LittleEndian.PutUint64(frames[fileshare.HeaderSize:], uint64(time.Now().UnixNano()))
	r.stream.write(frames)
}
