package standin

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
)

// sayPatience bounds the wait for a stderr that nobody reads.
const sayPatience = 5 * time.Second

// stdioKinds are in the order of their descriptors.
var stdioKinds = []protocol.StreamKind{protocol.StreamStdin, protocol.StreamStdout, protocol.StreamStderr}

// endpoints has the process's stdio, once [TakeStdio] has taken it. Only then can
// the stand-in be saved.
var endpoints map[protocol.StreamKind]*endpoint

// TakeStdio moves the process's stdio to other descriptors, and leaves
// /dev/null in its place, so that no stray print or child can reach it.
func TakeStdio() (Stdio, error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return Stdio{}, err
	}
	defer null.Close()
	endpoints = map[protocol.StreamKind]*endpoint{}
	for fd, kind := range stdioKinds {
		moved, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, len(stdioKinds))
		if err == nil {
			err = unix.Dup3(int(null.Fd()), fd, 0)
		}
		if err != nil {
			return Stdio{}, fmt.Errorf("take over %s: %w", kind, err)
		}
		endpoints[kind] = newEndpoint(moved, string(kind))
	}
	return Stdio{In: endpoints[protocol.StreamStdin].file, Out: endpoints[protocol.StreamStdout].file, Err: endpoints[protocol.StreamStderr].file}, nil
}

func (s *StandIn) copyInput(stream io.ReadWriteCloser) {
	if !s.config.Terminal {
		go func() {
			// The guest ends its side when the process has closed its stdin.
			_, _ = stream.Read(make([]byte, 1))
			s.stdio.In.Close()
		}()
	}
	from, chunk := cmp.Or(endpoints[protocol.StreamStdin], plainEndpoint(s.stdio.In)), make([]byte, chunkSize)
	// Whatever ends the copy, the process sees the end of its input.
	defer stream.Close()
	for data, err := from.held, error(nil); err == nil; data, err = from.read(chunk) {
		if len(data) == 0 {
			continue
		}
		if _, err := stream.Write(data); err != nil {
			return
		}
	}
}

// copied is what became of one output.
type copied struct {
	kind  protocol.StreamKind
	bytes int64
	// refused says that a write on the host failed. As under runc, the process
	// then finds its pipe broken, and its status is its own.
	refused bool
}

// check fails if output did not arrive that the guest's last notice counts.
func (c copied) check(last protocol.Notice) error {
	if sent := last.Sent[c.kind]; !c.refused && c.bytes != sent {
		return fmt.Errorf("%d of the %d bytes of %s arrived", c.bytes, sent, c.kind)
	}
	return nil
}

// copyOutput copies a stream to its end, after the output that a checkpoint held.
func (s *StandIn) copyOutput(file *os.File, stream *protocol.LastingStream, kind protocol.StreamKind) copied {
	to, result, chunk := cmp.Or(endpoints[kind], plainEndpoint(file)), copied{kind: kind}, make([]byte, chunkSize)
	writeErr := to.write(to.held, func(n int) { to.held = to.held[n:] })
	for writeErr == nil {
		data, err := stream.Peek(chunk)
		result.bytes += int64(len(data))
		if writeErr = to.write(data, stream.Discard); err != nil && writeErr == nil {
			return result // The count tells whether this end came too soon.
		}
	}
	s.send(protocol.Command{Broken: kind})
	switch {
	case errors.Is(writeErr, unix.ENOSPC), errors.Is(writeErr, unix.EDQUOT):
		s.record(protocol.Event{Kind: protocol.EventDiskFull, Detail: string(kind)})
	case errors.Is(writeErr, unix.EPIPE), errors.Is(writeErr, unix.ECONNRESET), s.config.Terminal && errors.Is(writeErr, unix.EIO):
		// The reader left, which is no news to anyone.
	default:
		s.say(fmt.Sprintf("csbx: pass on %s: %v", kind, writeErr))
	}
	_, _ = io.Copy(io.Discard, stream)
	result.refused = true
	return result
}

// record puts an event in the report. Lost writes are also told on stderr, if
// no verdict will, since the process may never learn of them.
func (s *StandIn) record(event protocol.Event) {
	if s.recorder != nil {
		s.recorder.Event(event)
	}
	// Under runc neither of these would have happened so, and nothing else would tell.
	switch {
	case event.Kind == protocol.EventDiskFull && (s.recorder == nil || !s.config.Verdict):
		s.toldOfLoss.Do(func() { s.say(report.Explain(event)) })
	case event.Kind == protocol.EventOOM && event.Ceiling > 0 && !s.config.Verdict:
		s.toldOfCeiling.Do(func() { s.say(report.Explain(event)) })
	}
	if event.Kind == protocol.EventOwnerStopped {
		s.ownerStopped = &event
	}
}

func (s *StandIn) sendSize() {
	if !s.config.Terminal {
		return
	}
	for _, file := range []*os.File{s.stdio.In, s.stdio.Out, s.stdio.Err} {
		size, err := unix.IoctlGetWinsize(int(file.Fd()), unix.TIOCGWINSZ)
		if err == nil && size.Row != 0 {
			s.send(protocol.Command{Resize: &protocol.WindowSize{Rows: size.Row, Columns: size.Col}})
			return
		}
	}
}

// say writes a line of csbx's own to the process's stderr.
func (s *StandIn) say(line string) {
	if s.config.Terminal && !s.config.BareNewlines {
		line += "\r"
	}
	said := make(chan struct{})
	go func() {
		defer close(said)
		_, _ = fmt.Fprintln(s.stdio.Err, line)
	}()
	select {
	case <-said:
	case <-time.After(sayPatience):
	}
}
