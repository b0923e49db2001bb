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
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/wire"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Server serves the exports of one sandbox.
type Server struct {
	fdDir  string
	limits Limits
	used   usage
	mounts hostMounts
	// shrink gives memory back to the host, once for all lanes that have gone idle.
	shrink *time.Timer

	sendMu sync.Mutex
	stream *os.File

	// mu guards what follows, the owners of each export and the inbox of each
	// lane. It is never held while waiting for the guest or for a file system.
	mu         sync.Mutex
	exports    map[fileshare.ExportID]*export
	lastExport fileshare.ExportID
	accounts   map[string]*account
	// lanes are keyed by device. The one for noDevice refuses unknown exports.
	lanes map[uint64]*lane
	// queued is the weight of all inboxes, and drained is signalled when it falls.
	queued  int
	drained sync.Cond
}

const noDevice = 0

// New returns a server with no exports. fdDir is the path of /proc/self/fd.
// The server clears the process's umask.
func New(fdDir string, limits Limits) *Server {
	unix.Umask(0)
	s := &Server{
		fdDir:    fdDir,
		limits:   limits,
		exports:  map[fileshare.ExportID]*export{},
		accounts: map[string]*account{},
		lanes:    map[uint64]*lane{},
	}
	s.drained.L = &s.mu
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

// Serve answers the guest until it closes the stream or breaks the framing.
func (s *Server) Serve(stream int) error {
	if err := unix.SetNonblock(stream, true); err != nil {
		return fmt.Errorf("serve the guest: %w", err)
	}
	s.stream = os.NewFile(uintptr(stream), "stream")
	ended := make(chan error, 2)
	go func() { ended <- s.receive(bufio.NewReader(s.stream)) }()
	// While the inboxes are full, no read would learn that the guest has gone.
	go func() { ended <- awaitHangUp(stream) }()
	err := <-ended
	if err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET) {
		return nil
	}
	return fmt.Errorf("serve the guest: %w", err)
}

func awaitHangUp(fd int) error {
	for {
		if _, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd)}}, nil, nil); err != unix.EINTR {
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
		s.route(f)
	}
}

// checkFrame fails for a frame that is too broken to be answered.
func checkFrame(f fileshare.Frame) error {
	switch f.Kind {
	case fileshare.KindMessage:
		if header, _, ok := wire.Cut[wire.InHeader](f.Payload); !ok || int(header.Len) != len(f.Payload) {
			return errors.New("a request's length does not match its frame")
		}
	case fileshare.KindSync, fileshare.KindFlush:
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
	fileshare.PutHeader(frames[:stampSize], fileshare.KindTime, 0)
	binary.LittleEndian.PutUint64(frames[fileshare.HeaderSize:], uint64(time.Now().UnixNano()))
	_, _ = s.stream.Write(frames)
}

// closeFD is for descriptors whose closing has nothing to report: writes are
// not buffered, and fsync has returned their errors to whoever asked.
func closeFD(fd int) { _ = unix.Close(fd) }
