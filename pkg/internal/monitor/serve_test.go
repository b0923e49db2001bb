package monitor

import (
	"errors"
	"io"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

// connected returns a monitor that has only its session, and the guest's end.
func connected(t *testing.T) (*monitor, *yamux.Session) {
	hostPort, guestPort := net.Pipe()
	host, hostErr := protocol.HostSession(hostPort)
	guest, guestErr := protocol.GuestSession(guestPort)
	check(t, errors.Join(hostErr, guestErr))
	t.Cleanup(func() { host.Close(); guest.Close() })
	m := &monitor{lost: make(chan error, 1)}
	m.link.Store(&link{session: host})
	return m, guest
}

// lead returns both ends of a stream that passes through a monitor's socket.
func lead(t *testing.T) (*net.UnixConn, net.Conn) {
	m, guest := connected(t)
	address := &net.UnixAddr{Net: "unix", Name: filepath.Join(t.TempDir(), "m")}
	listener, err := net.ListenUnix("unix", address)
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	go m.serveHost(listener)
	conn, err := net.DialUnix("unix", nil, address)
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	want := protocol.Header{Kind: protocol.StreamStdout, Process: "p"}
	check(t, protocol.Write(conn, want))
	stream, err := guest.Accept()
	check(t, err)
	if got, err := protocol.Read[protocol.Header](stream); got != want {
		t.Fatalf("got the header %v, %v", got, err)
	}
	return conn, stream
}

func TestEachDirectionEndsByItself(t *testing.T) {
	conn, stream := lead(t)
	_, err := io.WriteString(conn, "question")
	check(t, errors.Join(err, conn.CloseWrite()))
	question, err := io.ReadAll(stream)
	check(t, err)
	_, err = io.WriteString(stream, string(question)+" answered")
	check(t, errors.Join(err, stream.Close()))
	if answer, err := io.ReadAll(conn); string(answer) != "question answered" || err != nil {
		t.Errorf("got %q, %v", answer, err)
	}
}

func TestAHostProcessThatLeftDoesNotHoldUpTheGuest(t *testing.T) {
	conn, stream := lead(t)
	conn.Close()
	_, err := stream.Write(make([]byte, 4<<20))
	check(t, err)
}

func TestAGuestGetsOnlySoManyStreams(t *testing.T) {
	m, guest := connected(t)
	go m.serveGuest(m.link.Load().session)
	open := func() net.Conn {
		stream, err := protocol.OpenStream(guest, protocol.Header{Kind: protocol.StreamRPC})
		check(t, err)
		return stream
	}
	// The host serves no calls, and says so by closing its side.
	awaitRefusal := func(stream net.Conn) {
		if _, err := stream.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Fatalf("got %v", err)
		}
	}
	var held net.Conn
	for range maxGuestStreams {
		held = open()
		awaitRefusal(held)
	}
	extra := open()
	check(t, extra.SetReadDeadline(time.Now().Add(200*time.Millisecond)))
	if _, err := extra.Read(make([]byte, 1)); !errors.Is(err, yamux.ErrTimeout) {
		t.Fatalf("a stream beyond the limit was served: %v", err)
	}
	check(t, errors.Join(extra.SetReadDeadline(time.Time{}), held.Close()))
	awaitRefusal(extra)
}
