package protocol

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
)

// yamux and ttrpc trust their peer further than the host can trust a guest.
// The readers here keep from them the frames that they would not bound.

// MaxAnswerSize bounds the answer to a call, in bytes. The largest honest one,
// to [Stats], has a few thousand.
const MaxAnswerSize = 256 << 10

// ErrPing ends the session of a guest that sends a ping. No honest one does,
// and yamux would start a goroutine for each, to wait until the guest reads.
var ErrPing = errors.New("the guest sent a ping, which the protocol does not allow")

// withoutPings follows the frames of a yamux session, and fails at a ping.
type withoutPings struct {
	io.ReadWriteCloser
	// header is version, type, flags (2), stream (4) and length (4).
	header [12]byte
	filled int
	// body is how much of a data frame is still to come.
	body int
}

func (w *withoutPings) Read(buffer []byte) (int, error) {
	const typeData, typePing = 0, 2
	n, err := w.ReadWriteCloser.Read(buffer)
	for rest := buffer[:n]; len(rest) > 0; {
		skipped := min(w.body, len(rest))
		copied := copy(w.header[w.filled:], rest[skipped:])
		w.body, w.filled, rest = w.body-skipped, w.filled+copied, rest[skipped+copied:]
		if w.filled < len(w.header) {
			break
		}
		w.filled = 0
		switch w.header[1] {
		case typePing:
			return 0, ErrPing
		case typeData:
			w.body = int(binary.BigEndian.Uint32(w.header[8:]))
		}
	}
	return n, err
}

// oneAnswer shows a ttrpc client the answer to its first call, and nothing
// else. The client would write a line to the log for every other frame.
type oneAnswer struct {
	net.Conn
	// over is closed when the call has ended, and abort ends it.
	over  <-chan struct{}
	abort context.CancelCauseFunc
	frame *bytes.Reader
}

func (a *oneAnswer) Read(buffer []byte) (int, error) {
	if a.frame == nil {
		frame, err := readAnswer(a.Conn)
		if err != nil {
			a.abort(err)
			return 0, io.EOF
		}
		a.frame = bytes.NewReader(frame)
	}
	if a.frame.Len() == 0 {
		// An end that came sooner could overtake the answer.
		<-a.over
	}
	return a.frame.Read(buffer)
}

func readAnswer(r io.Reader) ([]byte, error) {
	const firstCall, typeResponse = 1, 2
	// The header is length (4), call (4), type and flags.
	header := make([]byte, 10)
	if _, err := io.ReadFull(r, header); errors.Is(err, io.EOF) {
		return nil, errors.New("the stream was closed")
	} else if err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(header)
	if binary.BigEndian.Uint32(header[4:]) != firstCall || header[8] != typeResponse {
		return nil, errors.New("it sent something other than an answer")
	}
	if size > MaxAnswerSize {
		return nil, fmt.Errorf("an answer of %d bytes is over the limit of %d", size, MaxAnswerSize)
	}
	frame := append(header, make([]byte, size)...)
	_, err := io.ReadFull(r, frame[len(header):])
	return frame, err
}
