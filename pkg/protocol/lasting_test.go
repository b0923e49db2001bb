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

// line is a port that serves one session after another, as a serial one does, with
// both ends of a stream that lasts through them.
type line struct {
	t                   *testing.T
	hostPort, guestPort *os.File
	host, guest         *yamux.Session
	hostEnd, guestEnd   *LastingStream
}

func newLine(t *testing.T) *line {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	check(t, err)
	l := &line{t: t, hostPort: os.NewFile(uintptr(pair[0]), "host"), guestPort: os.NewFile(uintptr(pair[1]), "guest")}
	t.Cleanup(func() { l.hostPort.Close(); l.guestPort.Close() })
	host, guest := l.connect()
	l.hostEnd, l.guestEnd = NewLastingStream(host), NewLastingStream(guest)
	return l
}

// connect begins a session, and returns both ends of a stream of it.
func (l *line) connect() (host, guest net.Conn) {
	var hostErr, guestErr error
	check(l.t, l.guestPort.SetDeadline(time.Time{}))
	l.host, hostErr = HostSession(Lend(l.hostPort))
	l.guest, guestErr = GuestSession(Lend(l.guestPort))
	check(l.t, hostErr, guestErr)
	host, hostErr = l.host.Open()
	guest, guestErr = l.guest.Accept()
	check(l.t, hostErr, guestErr)
	return host, guest
}

func (l *line) hangUp() {
	l.guestEnd.Suspend()
	// This stands for the answer to Detach, which follows all of the guest's output.
	_, openErr := l.guest.Open()
	_, acceptErr := l.host.Accept()
	l.hostEnd.Suspend()
	confirmed := make(chan error)
	go func() {
		<-l.guest.CloseChan()
		confirmed <- errors.Join(l.guest.Close(), ConfirmHangUp(l.guestPort))
	}()
	check(l.t, openErr, acceptErr, l.host.Close(), HangUp(l.hostPort, time.Now().Add(time.Minute)), <-confirmed)
}

func (l *line) reconnect() {
	l.hangUp()
	host, guest := l.connect()
	l.hostEnd.Resume(host)
	l.guestEnd.Resume(guest)
}

func TestALastingStreamLosesNothingBetweenSessions(t *testing.T) {
	const sessions, portion = 30, 100_000
	l := newLine(t)
	ends := []*LastingStream{l.hostEnd, l.guestEnd}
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
			check(t, err)
		}
		l.reconnect()
	}
	for i, end := range ends {
		if _, err := io.Copy(&got[i], end); err != nil || !bytes.Equal(got[i].Bytes(), sent) {
			t.Errorf("end %d read %d of %d bytes: %v", i, got[i].Len(), len(sent), err)
		}
	}
}

func TestALastingStreamEndsOnlyWhenItsOtherSideHas(t *testing.T) {
	l := newLine(t)
	_, err := l.guestEnd.Write([]byte("last words"))
	check(t, err, l.guestEnd.Close())
	l.reconnect()
	if got, err := io.ReadAll(l.hostEnd); string(got) != "last words" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestALastingStreamTellsWhatIsUnread(t *testing.T) {
	l := newLine(t)
	sent := make([]byte, 200_000)
	_, _ = rand.Read(sent)
	_, err := l.guestEnd.Write(sent)
	check(t, err)
	l.hangUp()
	peeked, err := l.hostEnd.Peek(make([]byte, 100))
	check(t, err)
	l.hostEnd.Discard(10)
	for range 2 {
		if got := l.hostEnd.Unread(); !bytes.Equal(got, sent[10:]) {
			t.Fatalf("%d bytes are unread, want %d", len(got), len(sent[10:]))
		}
	}
	rest := make([]byte, len(sent)-len(peeked))
	if _, err := io.ReadFull(l.hostEnd, rest); err != nil || !bytes.Equal(rest, sent[len(peeked):]) {
		t.Errorf("the reader has lost bytes by it: %v", err)
	}
}
