// Package inotify reads inotify's events at the moments that its caller chooses, so
// that the caller can tell which of them came before a request.
package inotify

import (
	"bytes"
	"errors"
	"iter"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// The events of a name in a directory, and those of a file.
const (
	NameEvents  = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	InodeEvents = unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CLOSE_WRITE
)

const (
	largestEvent = unix.SizeofInotifyEvent + unix.NAME_MAX + 1
	// maxEventBytes holds a full queue of the kernel's default length.
	maxEventBytes = (1<<14 + 1) * largestEvent
	hushTime      = 2 * time.Millisecond
)

// Instance is an inotify instance. A nil one has no events.
type Instance struct {
	fd    int
	buf   []byte
	ready func()
	// gate is an epoll instance, which is in Go's poller. It holds fd, but not while hushed.
	gate   int
	poller *os.File
	// mu guards the rest.
	mu             sync.Mutex
	hushed, closed bool
}

// Open makes an instance that counts, with its watches, against user's limits. It
// calls ready, on another goroutine, whenever there may be new events.
func Open(user int, ready func()) (*Instance, error) {
	fd, err := initAs(user)
	if err != nil {
		return nil, err
	}
	in := &Instance{fd: fd, buf: make([]byte, 16<<10), ready: ready}
	if in.gate, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err == nil {
		// Go watches only a descriptor that does not block.
		err = errors.Join(unix.SetNonblock(in.gate, true), in.control(unix.EPOLL_CTL_ADD))
	}
	if err != nil {
		_, _ = unix.Close(fd), unix.Close(in.gate)
		return nil, err
	}
	in.poller = os.NewFile(uintptr(in.gate), "inotify")
	conn, _ := in.poller.SyscallConn() // it fails only for a nil file
	go func() {
		// Read returns when the file is closed.
		_ = conn.Read(func(uintptr) bool {
			ready()
			return false
		})
	}()
	return in, nil
}

// initAs changes the calling thread's effective uid, which the kernel goes by.
func initAs(user int) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	become := func(uid int) unix.Errno {
		const same = ^uintptr(0)
		_, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, same, uintptr(uid), same)
		return errno
	}
	if errno := become(user); errno != 0 {
		return -1, errno
	}
	defer func() { _ = become(0) }() // the real uid is always allowed
	return unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
}

// Close ends all watches.
func (in *Instance) Close() {
	if in == nil {
		return
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.closed = true
	_, _ = in.poller.Close(), unix.Close(in.fd)
}

func (in *Instance) control(op int) error {
	return unix.EpollCtl(in.gate, op, in.fd, &unix.EpollEvent{Events: unix.EPOLLIN})
}

// Hush puts off the calls of ready for a moment. It is for a caller that is about to
// raise events and drain them, each of which would wake a thread for nothing.
func (in *Instance) Hush() {
	if in == nil {
		return
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.hushed && !in.closed && in.control(unix.EPOLL_CTL_DEL) == nil {
		in.hushed = true
		time.AfterFunc(hushTime, in.listen)
	}
}

func (in *Instance) listen() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.closed {
		return
	}
	if in.hushed = in.control(unix.EPOLL_CTL_ADD) != nil; in.hushed {
		in.ready() // The kernel is short of memory, so this polls.
		time.AfterFunc(hushTime, in.listen)
	}
}

// Add watches a file, and returns the id that all watches of its inode share.
func (in *Instance) Add(path string, mask uint32) (int32, error) {
	id, err := unix.InotifyAddWatch(in.fd, path, mask)
	return int32(id), err
}

// Remove ends a watch. It is gone already if the inode is.
func (in *Instance) Remove(id int32) { _, _ = unix.InotifyRmWatch(in.fd, uint32(id)) }

// Pending reports whether the kernel may have events.
func (in *Instance) Pending() bool {
	if in == nil {
		return false
	}
	n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(in.fd), Events: unix.POLLIN}}, &unix.Timespec{}, nil)
	return n != 0 || err != nil
}

// Drain empties the kernel's queue. If that takes too much room, the events end
// with IN_Q_OVERFLOW. They are valid until the next call.
func (in *Instance) Drain() (events []byte) {
	if in == nil {
		return nil
	}
	for events = in.buf[:0]; len(events) < maxEventBytes; events = slices.Grow(events, len(in.buf)) {
		space := events[len(events):cap(events)]
		n, err := unix.Read(in.fd, space)
		if err != nil {
			return events
		}
		if events = events[:len(events)+n]; len(space)-n >= largestEvent {
			return events
		}
	}
	in.ready()
	return fuse.Append(events, unix.InotifyEvent{Mask: unix.IN_Q_OVERFLOW})
}

// Event is one of inotify's. Name is empty if it is about the watched file itself.
type Event struct {
	unix.InotifyEvent
	Name string
}

// Decode yields the events in what was read from an instance.
func Decode(events []byte) iter.Seq[Event] {
	return func(yield func(Event) bool) {
		for len(events) > 0 {
			header, rest, _ := fuse.Cut[unix.InotifyEvent](events)
			name, _, _ := bytes.Cut(rest[:header.Len], []byte{0})
			if events = rest[header.Len:]; !yield(Event{header, string(name)}) {
				return
			}
		}
	}
}
