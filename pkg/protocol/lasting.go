package protocol

import (
	"bytes"
	"io"
	"net"
	"slices"
	"sync"
	"time"
)

// LastingStream is a stream of a stand-in, which goes on in the next session
// with no byte lost or repeated. Both ends are suspended before a session ends.
type LastingStream struct {
	writing sync.Mutex // Keeps one write's bytes together.

	mu      sync.Mutex // Guards the fields below.
	changed sync.Cond
	// current is nil while the stream is suspended.
	current net.Conn
	// earlier are the streams of past sessions, which may hold unread bytes.
	earlier []io.Reader
	// peeked are the bytes that Peek has returned, and Discard has yet to drop.
	peeked []byte
	// inRead says that a read is under way, and inWrite a write on the newest stream.
	inRead, inWrite bool
	closed          bool
	written         int64
}

// NewLastingStream starts with a stream of the present session.
func NewLastingStream(stream net.Conn) *LastingStream {
	l := &LastingStream{current: stream}
	l.changed.L = &l.mu
	return l
}

// Read is for one goroutine at a time.
func (l *LastingStream) Read(buffer []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.read(buffer)
}

// Peek is for a reader that passes the bytes on, and does not use Read. They count
// as unread until [LastingStream.Discard], which must drop all before the next Peek.
func (l *LastingStream) Peek(buffer []byte) ([]byte, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n, err := l.read(buffer)
	l.peeked = buffer[:n]
	return l.peeked, err
}

// Discard drops the first n bytes of those from [LastingStream.Peek].
func (l *LastingStream) Discard(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.peeked = l.peeked[n:]
}

// Unread returns a copy of the bytes that have arrived and are still to be read. The
// stream must be suspended, and its session closed.
func (l *LastingStream) Unread() []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.inRead {
		l.changed.Wait()
	}
	var rest bytes.Buffer
	for _, stream := range l.earlier {
		// A stream of a closed session can report an error ahead of its last bytes.
		for n := int64(1); n > 0; {
			n, _ = rest.ReadFrom(stream)
		}
	}
	l.earlier = []io.Reader{&rest}
	return slices.Concat(l.peeked, rest.Bytes())
}

// read is called with mu held.
func (l *LastingStream) read(buffer []byte) (int, error) {
	for {
		var stream io.Reader
		switch {
		case len(l.earlier) > 0:
			stream = l.earlier[0]
		case l.current != nil:
			stream = l.current
		default:
			l.changed.Wait()
			continue
		}
		l.inRead = true
		l.mu.Unlock()
		n, err := stream.Read(buffer)
		l.mu.Lock()
		l.inRead = false
		l.changed.Broadcast()
		switch {
		case err == nil || stream == l.current:
			return n, err
		case n > 0:
			return n, nil
		}
		// If the other side had closed it, that comes again on the next.
		l.earlier = l.earlier[1:]
	}
}

func (l *LastingStream) Write(data []byte) (done int, err error) {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	for {
		for l.current == nil {
			l.changed.Wait()
		}
		stream := l.current
		l.inWrite = true
		l.mu.Unlock()
		n, err := stream.Write(data[done:])
		l.mu.Lock()
		done, l.written, l.inWrite = done+n, l.written+int64(n), false
		l.changed.Broadcast()
		if err == nil || stream == l.current {
			return done, err
		}
	}
}

// Close ends the sending half, as [CloseWrite] does.
func (l *LastingStream) Close() error {
	l.mu.Lock()
	stream := l.current
	l.closed = true
	l.mu.Unlock()
	if stream == nil {
		return nil
	}
	return CloseWrite(stream)
}

// Suspend returns when no more will be written in this session. It does not wait
// for the other side to read. The result is all that was ever written.
func (l *LastingStream) Suspend() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current != nil {
		_ = l.current.SetWriteDeadline(time.Now()) // It cannot fail on a stream of a session.
		l.earlier, l.current = append(l.earlier, l.current), nil
	}
	for l.inWrite {
		l.changed.Wait()
	}
	return l.written
}

// Resume goes on with a stream of the next session.
func (l *LastingStream) Resume(stream net.Conn) {
	l.mu.Lock()
	l.current = stream
	closed := l.closed
	l.changed.Broadcast()
	l.mu.Unlock()
	if closed {
		_ = CloseWrite(stream) // A session that has failed shows in the next read.
	}
}
