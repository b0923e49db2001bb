package protocol

import (
	"encoding/binary"
	"io"
)

// maxJoinedBody is the largest body that is worth copying to save a write.
const maxJoinedBody = 16 << 10

// wholeFrames joins the two writes in which yamux sends a frame, its header and
// its body. Each write to a port interrupts the other side of the VM's boundary.
type wholeFrames struct {
	io.ReadWriteCloser
	// held is a header whose body comes next.
	held []byte
	// inBody says that the next write is a body.
	inBody bool
}

func (w *wholeFrames) Write(part []byte) (int, error) {
	const headerSize, typeData = 12, 0
	if !w.inBody && len(part) == headerSize && part[1] == typeData {
		size := binary.BigEndian.Uint32(part[8:])
		if w.inBody = size > 0; w.inBody && size <= maxJoinedBody {
			w.held = append(w.held, part...)
			return len(part), nil
		}
		return w.ReadWriteCloser.Write(part)
	}
	w.inBody = false
	if len(w.held) == 0 {
		return w.ReadWriteCloser.Write(part)
	}
	w.held = append(w.held, part...)
	n, err := w.ReadWriteCloser.Write(w.held)
	w.held = w.held[:0]
	return max(0, n-headerSize), err
}
