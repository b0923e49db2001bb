// Package tap has the kernel copy a few of a container's system calls: the writes that
// start as the lines of a sanitizer's report do, the calls with which a process fails,
// and those that its filter kills for their arguments.
//
// No option of a sanitizer could give its report: log_path takes that from stderr,
// log_to_syslog needs a socket, and projects replace the variables.
package tap

import (
	"encoding/binary"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
)

const (
	ringSize = 256 << 10
	// pause bounds the agent's work for a workload that floods the tap.
	pause = 5 * time.Millisecond
)

// Call is a system call.
type Call struct {
	Number int
	// First and Second are its arguments, as ints.
	First, Second uint32
	// LocalPID is the caller's in its container.
	PID, LocalPID, UID, GID int
	Command                 string
	// Text is the start of what a write was given.
	Text string
}

// Status returns the one with which the call ends its process, or zero.
func (c Call) Status() int {
	switch {
	case c.Number == unix.SYS_EXIT_GROUP:
		return int(c.First & 0xff)
	case c.Number == unix.SYS_TGKILL && int(c.First) == c.LocalPID:
		return 128 + int(unix.SIGABRT) // No other signal is copied.
	}
	return 0
}

// Tap is that of one container. A nil one copies nothing.
type Tap struct {
	handle func(Call)
	links  []link.Link
	// ready is the ring again, for the runtime's poller.
	ready *os.File

	mu     sync.Mutex // Guards the reader, and is held while a call is handled.
	reader *ringbuf.Reader
}

// Open calls handle, one at a time, for the calls in the pid namespace of a process.
func Open(pid int, handle func(Call)) (*Tap, error) {
	t := &Tap{handle: handle}
	if err := t.attach(pid); err != nil {
		t.Close()
		return nil, err
	}
	go func() {
		conn, err := t.ready.SyscallConn()
		for err == nil {
			err = conn.Read(func(uintptr) bool { return t.Drain() })
			time.Sleep(pause)
		}
	}()
	return t, nil
}

// attach closes most of what it makes: a link keeps its program in being, and that its maps.
func (t *Tap) attach(pid int) (err error) {
	var p parts
	if err := unix.Stat(proc.Path(pid, "ns/pid"), &p.namespace); err != nil {
		return err
	}
	if p.ring, err = ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.RingBuf, MaxEntries: ringSize}); err != nil {
		return err
	}
	defer p.ring.Close()
	if p.buffer, err = ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.PerCPUArray, KeySize: 4, ValueSize: uint32(recordSize + maxText), MaxEntries: 1}); err != nil {
		return err
	}
	defer p.buffer.Close()
	if t.reader, err = ringbuf.NewReader(p.ring); err != nil {
		return err
	}
	t.reader.SetDeadline(time.Unix(1, 0)) // It is never to wait.
	fd, err := unix.FcntlInt(uintptr(p.ring.FD()), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = unix.SetNonblock(fd, true)
	t.ready = os.NewFile(uintptr(fd), "ring")
	return errors.Join(err, t.link("sys_enter", atEntry(p)), t.link("sys_exit", atExit(p)))
}

func (t *Tap) link(tracepoint string, instructions asm.Instructions) error {
	// The kernel lets no program with another word here read memory.
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.RawTracepoint, License: "GPL", Instructions: instructions})
	if err != nil {
		return err
	}
	defer program.Close()
	attached, err := link.AttachRawTracepoint(link.RawTracepointOptions{Name: tracepoint, Program: program})
	if err == nil {
		t.links = append(t.links, attached)
	}
	return err
}

// Drain returns once the calls so far have been handled, and tells whether there were any.
func (t *Tap) Drain() (found bool) {
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	var sample ringbuf.Record
	for left := ringSize; t.reader != nil && left > 0 && t.reader.AvailableBytes() > 0; left -= len(sample.RawSample) {
		if err := t.reader.ReadInto(&sample); errors.Is(err, os.ErrDeadlineExceeded) {
			continue // That was left from its last look at the ring.
		} else if err != nil {
			break
		}
		var r record
		_, _ = binary.Decode(sample.RawSample, binary.NativeEndian, &r) // The program wrote one.
		found = true
		t.handle(Call{
			Number: int(r.Number), First: r.First, Second: r.Second, PID: int(r.PID), LocalPID: int(r.LocalPID), UID: int(r.UID), GID: int(r.GID),
			Command: unix.ByteSliceToString(r.Command[:]), Text: string(sample.RawSample[recordSize:]),
		})
	}
	return found
}

// Close ends the tap. It does not wait for the kernel, which takes a grace period over that.
func (t *Tap) Close() {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if reader := t.reader; reader != nil {
		t.reader = nil
		go func() {
			for _, attached := range t.links {
				attached.Close()
			}
			reader.Close()
			t.ready.Close()
		}()
	}
}
