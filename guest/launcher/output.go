package main

import (
	"syscall"

	"golang.org/x/sys/unix"

	policy "github.com/csbx/csbx/guest/internal/launcher"
)

// output passes on what a program writes, up to its limit. It never blocks, so
// that a reader which stalls does not hold up signals.
type output struct {
	// streams are stdout and stderr. If those are one file there is only one,
	// which keeps their order. With no limit there is none.
	streams [2]stream
	count   int
	left    int64
	// ended says that the program has, and drained that the agent knows of all it wrote.
	ended, drained bool
}

type stream struct {
	// pipe has the waiter's end, or -1 once that is closed, and the program's.
	pipe [2]int32
	// piece is as much as a write takes without blocking.
	piece int
	// The bytes from start to end of its buffer wait to be written.
	start, end int
}

const (
	bufferSize = 64 << 10
	// pipeBuffer is PIPE_BUF.
	pipeBuffer = 4 << 10
)

var buffers [2][bufferSize]byte

func (o *output) makePipes() {
	if o.count = 2; sameFile(1, 2) {
		o.count = 1
	}
	for i := range o.count {
		s := &o.streams[i]
		s.piece = pipeBuffer
		if to := statOf(uintptr(i + 1)); isRegular(&to) {
			s.piece = bufferSize
		}
		must("make a pipe", syscall.SYS_PIPE2, address(&s.pipe), unix.O_CLOEXEC, 0, 0)
		for end, fd := range s.pipe {
			s.pipe[end] = int32(aboveStdio(uintptr(fd)))
		}
		must("set up a pipe", syscall.SYS_FCNTL, uintptr(s.pipe[0]), unix.F_SETFL, unix.O_NONBLOCK, 0)
	}
}

// redirect gives the program its ends.
func (o *output) redirect() {
	if o.count > 0 {
		must("redirect stdout", syscall.SYS_DUP2, uintptr(o.streams[0].pipe[1]), 1, 0, 0)
		must("redirect stderr", syscall.SYS_DUP2, uintptr(o.streams[o.count-1].pipe[1]), 2, 0, 0)
	}
}

func (o *output) start(limit int64) {
	o.left = limit
	for i := range o.count {
		closeFile(uintptr(o.streams[i].pipe[1]))
	}
}

// want says what each stream waits for.
func (o *output) want(files []unix.PollFd) {
	for i := range o.streams {
		switch s := &o.streams[i]; {
		case i >= o.count:
			files[i].Fd = -1
		case s.start < s.end:
			files[i] = unix.PollFd{Fd: int32(i + 1), Events: unix.POLLOUT}
		default:
			files[i] = unix.PollFd{Fd: s.pipe[0], Events: unix.POLLIN}
		}
	}
}

// advance does what the poll allows.
func (o *output) advance(files []unix.PollFd, to agent) {
	busy := false
	for i := range o.count {
		s, ready := &o.streams[i], files[i].Revents != 0
		if s.start < s.end && ready {
			s.write(uintptr(i+1), &buffers[i])
		}
		if s.start == s.end && s.pipe[0] >= 0 && (ready || o.ended) {
			o.read(s, &buffers[i], to)
		}
		busy = busy || s.start < s.end || s.pipe[0] >= 0
	}
	if o.ended && !busy && !o.drained {
		o.drained = true
		to.tell(policy.Drained)
	}
}

func (o *output) read(s *stream, buffer *[bufferSize]byte, to agent) {
	size, errno := call(syscall.SYS_READ, uintptr(s.pipe[0]), address(buffer), bufferSize, 0)
	switch {
	case errno == unix.EAGAIN && !o.ended:
	case errno != 0 || size == 0:
		s.close()
	case o.left >= 0:
		s.start, s.end = 0, int(min(int64(size), o.left))
		// The pipe stays open, or SIGPIPE could end the program before the agent does.
		if o.left -= int64(size); o.left < 0 {
			to.tell(policy.Overflowed)
		}
	case o.ended:
		s.close()
	}
}

func (s *stream) write(fd uintptr, buffer *[bufferSize]byte) {
	switch size, errno := call(syscall.SYS_WRITE, fd, address(&buffer[s.start]), uintptr(min(s.end-s.start, s.piece)), 0); errno {
	case 0:
		s.start += int(size)
	case unix.EAGAIN, unix.EINTR:
	default:
		// The program's next write then finds its own pipe broken.
		s.start = s.end
		s.close()
		if errno != unix.EPIPE {
			say("csbx: pass on the program's output: ", describe(errno))
		}
	}
}

func (s *stream) close() {
	if s.pipe[0] >= 0 {
		closeFile(uintptr(s.pipe[0]))
		s.pipe[0] = -1
	}
}
