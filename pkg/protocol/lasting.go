package protocol

import (
	"io"
	"net"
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
	earlier []net.Conn
	// inWrite says that a write is under way on the newest stream.
	inWrite       bool
	closed, ended bool
	written       int64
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
	for {
		stream := l.current
		switch {
		case len(l.earlier) > 0:
			stream = l.earlier[0]
		case l.ended:
			return 0, io.EOF
		case stream == nil:
			l.changed.Wait()
			continue
		}
		l.mu.Unlock()
		n, err := stream.Read(buffer)
		l.mu.Lock()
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
		for l.current == nil && !l.ended {
			l.changed.Wait()
		}
		if l.ended {
			return done, io.ErrClosedPipe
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

// End lets a suspended stream run out, when no session is to follow.
func (l *LastingStream) End() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ended = true
	l.changed.Broadcast()
}
