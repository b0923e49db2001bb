// Package passthrough answers an untrusted guest's FUSE requests from host
// descriptors, and tells the guest when what it has cached changes.
//
// The server reads the stream, and hands each request to the lane of its
// export's file system. A lane answers one at a time, so a file system that
// hangs holds up no other.
package passthrough

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// Server serves the exports of one sandbox.
type Server struct {
	fdDir   string
	limits  Limits
	used    usage
	mounts  hostMounts
	retries retries
	notes   notes
	// shrink gives memory back to the host, once for all lanes that have gone idle.
	shrink *time.Timer

	// sendMu guards the stream. While that is nil, senders wait for attached.
	sendMu   sync.Mutex
	stream   *os.File
	attached sync.Cond
	// detach is the barrier with which the guest has ended its stream, if it has.
	detach atomic.Pointer[barrier]

	// mu guards what follows, the claims on each tree and the inbox of each
	// lane. It is never held while waiting for the guest or for a file system.
	mu         sync.Mutex
	exports    map[fileshare.ExportID]*export
	trees      map[fileshare.ExportID]*tree
	lastExport fileshare.ExportID
	accounts   map[string]*account
	// lanes are keyed by device. The one for noDevice refuses unknown exports.
	lanes map[uint64]*lane
	// queued is the weight of all inboxes, and drained is signalled when it falls.
	queued  int
	drained sync.Cond
	// restoring is nil but between Expect and Conclude.
	restoring *restoration
}

const noDevice = 0

// New returns a server with no exports. fdDir is the path of /proc/self/fd, and log
// takes the lines that a user should see.
// The server clears the process's umask.
func New(fdDir string, limits Limits, log func(line string)) *Server {
	unix.Umask(0)
	s := &Server{
		fdDir:    fdDir,
		limits:   limits,
		notes:    notes{log: log},
		exports:  map[fileshare.ExportID]*export{},
		trees:    map[fileshare.ExportID]*tree{},
		accounts: map[string]*account{},
		lanes:    map[uint64]*lane{},
	}
	s.drained.L, s.attached.L = &s.mu, &s.sendMu
	s.mounts.fd = -1
	s.shrink = stoppedTimer(func() {
		runtime.GC() // a pool empties only at the second collection
		debug.FreeOSMemory()
	})
	s.lanes[noDevice] = s.startLane()
	return s
}

func stoppedTimer(f func()) *time.Timer {
	t := time.AfterFunc(time.Hour, f)
	t.Stop()
	return t
}

// ErrDetached says that the guest has ended its stream, and will come back on
// another. Until then the lanes stand still, and [Server.Save] can be called.
var ErrDetached = errors.New("the guest has detached")

// Serve answers the guest until it closes the stream, breaks the framing or
// detaches. Only after the last can it be called again.
func (s *Server) Serve(stream int) error {
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err := errors.Join(err, unix.SetNonblock(stream, true)); err != nil {
		return fmt.Errorf("serve the guest: %w", err)
	}
	file := os.NewFile(uintptr(stream), "stream")
	s.attach(file)
	received, hungUp := make(chan error, 1), make(chan error, 1)
	go func() { received <- s.receive(bufio.NewReader(file)) }()
	// While the inboxes are full, no read would learn that the guest has gone.
	go func() { hungUp <- awaitHangUp(stream, stop) }()
	select {
	case err = <-received:
	case err = <-hungUp:
	}
	if errors.Is(err, ErrDetached) {
		_, _ = unix.Write(stop, binary.NativeEndian.AppendUint64(nil, 1)) // It cannot be full.
		<-hungUp                                                          //nolint:errcheck // It has only been told to stop.
		closeFD(stop)
		s.endStream()
		return err
	}
	if err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET) {
		return nil
	}
	return fmt.Errorf("serve the guest: %w", err)
}

func (s *Server) attach(stream *os.File) {
	s.sendMu.Lock()
	s.stream = stream
	s.attached.Broadcast()
	s.sendMu.Unlock()

	s.detach.Store(nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.lanes {
		l.interrupt()
	}
}

// endStream echoes the guest's last frame, once every lane has reached it.
func (s *Server) endStream() {
	b := s.detach.Load()
	<-b.passed
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	_, _ = s.stream.Write(b.frame.Append(nil)) // A guest that is gone does not come back.
	_ = s.stream.Close()
	s.stream = nil
}

func awaitHangUp(fd, stop int) error {
	for {
		if _, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd)}, {Fd: int32(stop), Events: unix.POLLIN}}, nil, nil); err != unix.EINTR {
			return err
		}
	}
}

func (s *Server) receive(in io.Reader) error {
	header := make([]byte, fileshare.HeaderSize)
	for {
		if _, err := io.ReadFull(in, header); err != nil {
			return err
		}
		size, id, kind := binary.LittleEndian.Uint32(header), binary.LittleEndian.Uint32(header[4:]), binary.LittleEndian.Uint32(header[8:])
		if size > fileshare.MaxPayload {
			return fmt.Errorf("frame of %d bytes exceeds the limit of %d", size, fileshare.MaxPayload)
		}
		f := fileshare.Frame{Kind: fileshare.Kind(kind), Export: fileshare.ExportID(id), Payload: newPayload(int(size))}
		if _, err := io.ReadFull(in, f.Payload); err != nil {
			return err
		}
		if err := checkFrame(f); err != nil {
			return err
		}
		if s.route(f); f.Kind == fileshare.KindDetach {
			return ErrDetached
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

// send writes frames, whose first stampSize bytes are room for the host's time.
// No file that they describe was changed later than that. A stream that fails
// has hung up, which Serve sees.
func (s *Server) send(frames []byte) {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	for s.stream == nil {
		s.attached.Wait()
	}
	fileshare.PutHeader(frames[:stampSize], fileshare.KindTime, 0)
	binary.LittleEndian.PutUint64(frames[fileshare.HeaderSize:], uint64(time.Now().UnixNano()))
	_, _ = s.stream.Write(frames)
}

// closeFD is for descriptors whose closing has nothing to report: writes are
// not buffered, and fsync has returned their errors to whoever asked.
func closeFD(fd int) { _ = unix.Close(fd) }
