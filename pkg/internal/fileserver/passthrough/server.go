// Package passthrough answers an untrusted guest's FUSE requests from host
// descriptors, and tells the guest when what it has cached changes.
//
// One thread polls the stream and inotify, and answers each request in turn.
// Whatever would wait (a lock, the write rate, fsync) is parked instead.
package passthrough

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Server serves the exports of one sandbox.
type Server struct {
	fdDir  string
	limits Limits
	wake   int // an eventfd that interrupts the poll

	// mu guards all below and all that it leads to. It is never held while
	// waiting for the guest, so a stalled guest cannot block Add or Release.
	mu         sync.Mutex
	exports    map[fileshare.ExportID]*export
	lastExport fileshare.ExportID
	accounts   map[string]*account
	// lastID numbers nodes and handles, so that none is ever reused.
	lastID uint64
	used   usage
	umask  int

	out []byte // frames to send
	// notices follow the reply being built, since they may supersede it.
	notices []byte
	batch   noticeBatch
	held    heldFrames
	waiters lockWaiters
	// syncJobs counts the fsync calls that run beside the loop.
	syncJobs int

	cache    descriptorCache
	watcher  watcher
	cursors  cursors
	chores   chores
	pruneAt  int
	prunedAt time.Time
}

// usage counts what Limits and the constants beside it bound.
type usage struct {
	nodes, links, absent, handles, descriptors, lockRanges int
}

// New returns a server with no exports. fdDir is the path of /proc/self/fd.
// The server takes over the process's umask.
func New(fdDir string, limits Limits) (*Server, error) {
	wake, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("make an eventfd: %w", err)
	}
	return &Server{
		fdDir:    fdDir,
		limits:   limits,
		wake:     wake,
		exports:  map[fileshare.ExportID]*export{},
		accounts: map[string]*account{},
		lastID:   1,
		umask:    -1,
		watcher:  newWatcher(limits.Watches > 0),
		chores: chores{
			volatile: map[*node]struct{}{},
			expired:  map[place]noticeBatch{},
			writable: map[*node]struct{}{},
		},
	}, nil
}

// Serve answers the guest until it closes the stream or breaks the framing.
func (s *Server) Serve(stream int) error {
	// File system ids belong to a thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := unix.SetNonblock(stream, true)
	var in fileshare.Decoder
	for err == nil {
		err = s.turn(stream, &in)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		return nil
	}
	return fmt.Errorf("serve the guest: %w", err)
}

// turn answers what has arrived, and waits for more.
func (s *Server) turn(stream int, in *fileshare.Decoder) error {
	s.mu.Lock()
	starved, err := s.work(in)
	congested, deadline := s.congested(), s.deadline()
	out := s.out
	s.out = s.out[:0] // only this goroutine appends to it
	s.mu.Unlock()
	if err != nil {
		return err
	}
	if err := writeAll(stream, out); err != nil {
		return err
	}
	if !starved && !congested {
		return nil
	}

	fds := [...]unix.PollFd{
		{Fd: int32(stream), Events: unix.POLLIN},
		{Fd: int32(s.watcher.fd), Events: unix.POLLIN},
		{Fd: int32(s.wake), Events: unix.POLLIN},
	}
	if congested {
		fds[0].Events = 0 // a hang-up is reported all the same
	}
	if err := s.wait(fds[:], deadline, in); err != nil && !errors.Is(err, unix.EINTR) {
		return err
	}
	if fds[2].Revents != 0 {
		_, _ = unix.Read(s.wake, make([]byte, 8))
	}
	if fds[1].Revents != 0 {
		s.mu.Lock()
		s.readEvents(nil)
		s.mu.Unlock()
	}
	if fds[0].Revents == 0 {
		return nil
	}
	if congested {
		return io.EOF
	}
	switch n, err := unix.Read(stream, in.Space()); {
	case err == unix.EAGAIN || err == unix.EINTR:
	case err != nil:
		return err
	case n == 0:
		return io.EOF
	default:
		in.Filled(n)
	}
	return nil
}

// wait polls until the deadline, if there is one. An idle server keeps no buffers.
func (s *Server) wait(fds []unix.PollFd, deadline time.Time, in *fileshare.Decoder) error {
	timeout := restAfter
	if !deadline.IsZero() {
		timeout = max(time.Until(deadline), 0)
	}
	n, err := unix.Ppoll(fds, new(unix.NsecToTimespec(int64(timeout))), nil)
	if n != 0 || err != nil || !deadline.IsZero() {
		return err
	}
	s.mu.Lock()
	s.out, s.notices = nil, append([]byte(nil), s.notices...)
	s.mu.Unlock()
	if !in.Partial() {
		*in = fileshare.Decoder{}
	}
	debug.FreeOSMemory()
	_, err = unix.Ppoll(fds, nil, nil)
	return err
}

// work does what is due and a batch of requests. It reports whether it ran out
// of those.
func (s *Server) work(in *fileshare.Decoder) (starved bool, err error) {
	const batchBytes, batchFrames = 64 << 10, 64
	s.runDue(time.Now())
	for range batchFrames {
		if len(s.out) >= batchBytes || s.congested() {
			break
		}
		frame, ok, err := in.Next()
		if !ok {
			return true, err
		}
		if err := s.handleFrame(frame); err != nil {
			return false, err
		}
	}
	return false, nil
}

func (s *Server) handleFrame(f fileshare.Frame) error {
	defer s.sendNotices()
	switch f.Kind {
	case fileshare.KindMessage:
		return s.handleRequest(f.Export, f.Payload)
	case fileshare.KindUnmounted:
		if e := s.exports[f.Export]; e != nil {
			e.reset()
		}
		return nil
	case fileshare.KindSync, fileshare.KindFlush:
		if len(f.Payload) != fileshare.TokenSize {
			return fmt.Errorf("token of %d bytes", len(f.Payload))
		}
		s.closeWritable()
		due := s.held.lastWrite
		if f.Kind == fileshare.KindSync {
			s.readEvents(nil)
			s.repeatInvalidations()
			due = s.chores.unwatchedUntil
		}
		s.held.add(heldFrame{due: due, frame: f.Append(nil)})
		return nil
	}
	return fmt.Errorf("frame of unknown kind %d", f.Kind)
}

func (s *Server) sendNotices() {
	s.out = append(s.out, s.notices...)
	s.notices = s.notices[:0]
	s.batch++
}

// congested reports whether so much is parked that requests must wait.
func (s *Server) congested() bool {
	return len(s.held.frames) >= maxHeldFrames || s.held.bytes >= maxHeldBytes || s.syncJobs >= maxSyncJobs
}

func (s *Server) runDue(now time.Time) {
	if reached(s.chores.due, now) {
		s.chores.due = time.Time{}
		s.closeWritable()
		s.repeatInvalidations()
	}
	if reached(s.waiters.due, now) {
		s.retryLocks(now)
	}
	s.sendNotices()
	s.out = s.held.appendDue(s.out, now)
}

// deadline returns when runDue next has work, or zero.
func (s *Server) deadline() (first time.Time) {
	for _, t := range [...]time.Time{s.chores.due, s.waiters.due, s.held.next()} {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}

func reached(deadline, now time.Time) bool { return !deadline.IsZero() && !now.Before(deadline) }

// interrupt makes the loop look at state that another goroutine has changed.
func (s *Server) interrupt() {
	_, _ = unix.Write(s.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0})
}

func writeAll(fd int, b []byte) error {
	for len(b) > 0 {
		n, err := unix.Write(fd, b)
		if err == unix.EAGAIN {
			_, err = unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, nil, nil)
		}
		if err != nil && err != unix.EINTR {
			return err
		}
		b = b[max(n, 0):]
	}
	return nil
}

// closeFD is for descriptors whose closing has nothing to report: writes are
// not buffered, and fsync has returned their errors to whoever asked.
func closeFD(fd int) { _ = unix.Close(fd) }
