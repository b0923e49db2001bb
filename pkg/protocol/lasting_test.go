package protocol

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"
)

// line is a port that serves one session after another, as a serial one does.
type line struct {
	t                   *testing.T
	hostPort, guestPort *os.File
	host, guest         *yamux.Session
}

func newLine(t *testing.T) *line {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	l := &line{t: t, hostPort: os.NewFile(uintptr(pair[0]), "host"), guestPort: os.NewFile(uintptr(pair[1]), "guest")}
	l.check(err)
	t.Cleanup(func() { l.hostPort.Close(); l.guestPort.Close() })
	return l
}

func (l *line) check(errs ...error) {
	l.t.Helper()
	if err := errors.Join(errs...); err != nil {
		l.t.Fatal(err)
	}
}

// connect begins a session, and returns both ends of a stream of it.
func (l *line) connect() (host, guest net.Conn) {
	var hostErr, guestErr error
	l.check(l.guestPort.SetDeadline(time.Time{}))
	l.host, hostErr = HostSession(Lend(l.hostPort))
	l.guest, guestErr = GuestSession(Lend(l.guestPort))
	l.check(hostErr, guestErr)
	host, hostErr = l.host.Open()
	guest, guestErr = l.guest.Accept()
	l.check(hostErr, guestErr)
	return host, guest
}

func (l *line) hangUp(host, guest *LastingStream) {
	guest.Suspend()
	// This stands for the answer to Detach, which follows all of the guest's output.
	_, openErr := l.guest.Open()
	_, acceptErr := l.host.Accept()
	host.Suspend()
	confirmed := make(chan error)
	go func() {
		<-l.guest.CloseChan()
		confirmed <- errors.Join(l.guest.Close(), ConfirmHangUp(l.guestPort))
	}()
	l.check(openErr, acceptErr, l.host.Close(), HangUp(l.hostPort, time.Now().Add(time.Minute)), <-confirmed)
}

func TestALastingStreamLosesNothingBetweenSessions(t *testing.T) {
	const sessions, portion = 30, 100_000
	l := newLine(t)
	first, second := l.connect()
	ends := []*LastingStream{NewLastingStream(first), NewLastingStream(second)}
	sent, got := make([]byte, 2*sessions*portion), make([]bytes.Buffer, len(ends))
	_, _ = rand.Read(sent)
	for _, end := range ends {
		go func() {
			_, _ = end.Write(sent) // The comparison below tells.
			end.Close()
		}()
	}
	// The readers lag, so that each session ends with both windows full.
	for range sessions {
		for i, end := range ends {
			_, err := io.CopyN(&got[i], end, portion)
			l.check(err)
		}
		l.hangUp(ends[0], ends[1])
		first, second = l.connect()
		ends[0].Resume(first)
		ends[1].Resume(second)
	}
	for i, end := range ends {
		if _, err := io.Copy(&got[i], end); err != nil || !bytes.Equal(got[i].Bytes(), sent) {
			t.Errorf("end %d read %d of %d bytes: %v", i, got[i].Len(), len(sent), err)
		}
	}
}

func TestALastingStreamEndsOnlyWhenItsOtherSideHas(t *testing.T) {
	l := newLine(t)
	first, second := l.connect()
	host, guest := NewLastingStream(first), NewLastingStream(second)
	_, err := guest.Write([]byte("last words"))
	l.check(err, guest.Close())
	l.hangUp(host, guest)
	first, second = l.connect()
	host.Resume(first)
	guest.Resume(second)
	if got, err := io.ReadAll(host); string(got) != "last words" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestALastingStreamTellsWhatIsUnread(t *testing.T) {
	l := newLine(t)
	first, second := l.connect()
	host, guest := NewLastingStream(first), NewLastingStream(second)
	sent := make([]byte, 200_000)
	_, _ = rand.Read(sent)
	_, err := guest.Write(sent)
	l.check(err)
	l.hangUp(host, guest)
	peeked, err := host.Peek(make([]byte, 100))
	l.check(err)
	host.Discard(10)
	for range 2 {
		if got := host.Unread(); !bytes.Equal(got, sent[10:]) {
			t.Fatalf("%d bytes are unread, want %d", len(got), len(sent[10:]))
		}
	}
	rest := make([]byte, len(sent)-len(peeked))
	if _, err := io.ReadFull(host, rest); err != nil || !bytes.Equal(rest, sent[len(peeked):]) {
		t.Errorf("the reader has lost bytes by it: %v", err)
	}
}
