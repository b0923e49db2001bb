package protocol

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf8"

	"github.com/hashicorp/yamux"

	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

func framed(body string) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...)
}

func isPrintable(text string) bool {
	return utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) })
}

func TestReadTakesOneMessageAndNoMore(t *testing.T) {
	var wire bytes.Buffer
	want := Header{Kind: StreamStdout, Process: "p"}
	check(t, Write(&wire, want))
	wire.WriteString("output")
	if got, err := Read[Header](&wire); got != want || err != nil || wire.String() != "output" {
		t.Errorf("got %v, %v, and left %q", got, err, wire.String())
	}
}

func TestReadRefuses(t *testing.T) {
	for want, wire := range map[string][]byte{
		"over the limit":    framed(`{"kind":"` + strings.Repeat("x", MaxMessageSize) + `"}`),
		"cut short":         framed(`{"kind":"rpc"}`)[:9],
		"invalid character": framed("\x1b[2J"),
		"cannot unmarshal":  framed(`{"exit":{"status":` + strings.Repeat("9", 60000) + `}}`),
	} {
		_, err := Read[Notice](bytes.NewReader(wire))
		if err == nil || !strings.Contains(err.Error(), want) || len(err.Error()) > 2*maxErrorLength {
			t.Errorf("got %.200v, want a short error with %q", err, want)
		}
	}
}

func TestWriteRefusesWhatReadWould(t *testing.T) {
	var wire bytes.Buffer
	if err := Write(&wire, Event{Detail: strings.Repeat("x", MaxMessageSize)}); err == nil || wire.Len() > 0 {
		t.Errorf("got %v after %d bytes", err, wire.Len())
	}
}

func TestPrintable(t *testing.T) {
	for text, want := range map[string]string{
		"größe":           "größe",
		"a\nb\x1b[2J":     `a\nb\x1b[2J`,
		"\xff\u202e":      `\xff\u202e`,
		"0123456789extra": "0123456789...",
	} {
		if got := Printable(text, 10); got != want {
			t.Errorf("Printable(%q) = %q, want %q", text, got, want)
		}
	}
}

// The types and flags of yamux's frames.
const (
	data, window, ping = 0, 1, 2
	syn, fin, rst      = 1, 4, 8
)

func sessionFrame(kind byte, flags uint16, stream, length uint32) []byte {
	frame := binary.BigEndian.AppendUint16([]byte{0, kind}, flags)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(frame, stream), length)
}

// recording is a guest that sends what it holds, and ignores the host.
type recording struct{ io.Reader }

func (recording) Write(p []byte) (int, error) { return len(p), nil }
func (recording) Close() error                { return nil }

func TestOnlyARealPingIsRefused(t *testing.T) {
	aPing := sessionFrame(ping, syn, 0, 7)
	honest := bytes.Join([][]byte{sessionFrame(window, syn, 2, 1<<20), sessionFrame(data, 0, 2, 12), aPing}, nil)
	for _, split := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
		got, err := io.ReadAll(&withoutPings{ReadWriteCloser: recording{split(bytes.NewReader(honest))}})
		if err != nil || !bytes.Equal(got, honest) {
			t.Errorf("a ping as data: got %x, %v", got, err)
		}
		session, err := HostSession(recording{split(io.MultiReader(bytes.NewReader(honest), bytes.NewReader(aPing)))})
		check(t, err)
		for err == nil || errors.Is(err, yamux.ErrSessionShutdown) {
			_, err = session.Accept()
		}
		if !errors.Is(err, ErrPing) {
			t.Errorf("the session ended with %v", err)
		}
	}
}

func TestAGuestThatClosesNothingRunsOutOfStreams(t *testing.T) {
	hostPort, guestPort := net.Pipe()
	host, hostErr := HostSession(hostPort)
	guest, guestErr := GuestSession(guestPort)
	check(t, hostErr, guestErr)
	defer host.Close()
	for i := range MaxStreams {
		stream, err := OpenStream(host, Header{Kind: StreamRPC})
		if err == nil {
			_, err = guest.Accept()
		}
		if err != nil {
			t.Fatalf("stream %d: %v", i, err)
		}
		stream.Close()
	}
	if _, err := OpenStream(host, Header{Kind: StreamRPC}); err == nil {
		t.Error("a stream beyond the limit was opened")
	}
}

func checkRead[Message any](t *testing.T, wire []byte) {
	r := bytes.NewReader(wire)
	_, err := Read[Message](r)
	taken := len(wire) - r.Len()
	switch {
	case taken > 4+MaxMessageSize:
		t.Errorf("took %d bytes", taken)
	case err != nil && !isPrintable(err.Error()):
		t.Errorf("the error %q is not safe to print", err)
	case err == nil && taken != 4+int(binary.BigEndian.Uint32(wire)):
		t.Errorf("took %d bytes, which is not one message", taken)
	}
}

// FuzzMessages reads every message that a guest sends.
func FuzzMessages(f *testing.F) {
	for _, body := range []string{
		`{"kind":"dns"}`, `{"exit":{"status":1},"sent":{"stdout":5}}`, `{"event":{"kind":"oom","pid":1}}`,
		`{"resolver":"127.0.0.11","tcp":true}`, `{"destination":"[::1]:80","command":"cc"}`, `{"connected":true}`,
	} {
		f.Add([]byte(body))
		f.Add(framed(body))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		for _, wire := range [][]byte{input, framed(string(input))} {
			for _, check := range []func(*testing.T, []byte){
				checkRead[Header], checkRead[Notice], checkRead[NameQuery], checkRead[Asker], checkRead[Attempt], checkRead[ForwardReply],
			} {
				check(t, wire)
			}
		}
		if message, err := ReadDNS(bytes.NewReader(input)); err == nil {
			var again bytes.Buffer
			if err := WriteDNS(&again, message); err != nil || !bytes.HasPrefix(input, again.Bytes()) {
				t.Errorf("the DNS message %x does not survive a round trip: %v", message, err)
			}
		}
	})
}

func FuzzPrintable(f *testing.F) {
	f.Add("größe\n\x1b\xff", uint8(4))
	f.Fuzz(func(t *testing.T, text string, limit uint8) {
		// No byte takes more room than \xff does.
		if got := Printable(text, int(limit)); !isPrintable(got) || len(got) > 4*int(limit)+len("...") {
			t.Errorf("got %q", got)
		}
	})
}

// FuzzSession plays bytes to the host's session, which must come to an end.
func FuzzSession(f *testing.F) {
	header := framed(`{"kind":"dns"}`)
	f.Add(append(sessionFrame(data, syn, 2, uint32(len(header))), header...))
	f.Add(append(sessionFrame(window, syn|fin, 2, 0), sessionFrame(window, rst, 2, 0)...))
	f.Add(sessionFrame(ping, syn, 0, 0))
	f.Fuzz(func(t *testing.T, wire []byte) {
		session, err := HostSession(recording{bytes.NewReader(wire)})
		check(t, err)
		defer session.Close()
		delivered := int64(0)
		for {
			stream, err := session.Accept()
			if err != nil {
				break
			}
			n, _ := io.Copy(io.Discard, stream)
			delivered += n
		}
		if delivered > int64(len(wire)) {
			t.Errorf("%d bytes came out of %d", delivered, len(wire))
		}
	})
}
