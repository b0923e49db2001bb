package protocol

import (
	"encoding/binary"
	"io"
	"slices"
	"strings"
	"testing"
)

type writeLog struct {
	io.ReadCloser
	writes []string
}

func (l *writeLog) Write(part []byte) (int, error) {
	l.writes = append(l.writes, string(part))
	return len(part), nil
}

func TestAFrameIsOneWrite(t *testing.T) {
	header := func(kind byte, length int) string {
		return string(binary.BigEndian.AppendUint32([]byte{0, kind, 0, 0, 0, 0, 0, 1}, uint32(length)))
	}
	large, window, empty := strings.Repeat("x", maxJoinedBody+1), header(1, 99), header(0, 0)
	// The last body looks like the header of another.
	parts := []string{header(0, 2), "hi", window, empty, header(0, len(large)), large, header(0, 12), header(0, 5)}
	want := []string{header(0, 2) + "hi", window, empty, header(0, len(large)), large, header(0, 12) + header(0, 5)}
	var port writeLog
	frames := wholeFrames{ReadWriteCloser: &port}
	for _, part := range parts {
		if n, err := frames.Write([]byte(part)); n != len(part) || err != nil {
			t.Fatalf("wrote %d of %d: %v", n, len(part), err)
		}
	}
	if !slices.Equal(port.writes, want) {
		t.Errorf("the writes were %.30q", port.writes)
	}
}
