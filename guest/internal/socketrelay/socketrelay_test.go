package socketrelay

import (
	"errors"
	"io"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestSilentConnectionsDoNotFillAForwardedSocket(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	address := &net.UnixAddr{Net: "unix", Name: filepath.Join(t.TempDir(), "s")}
	listener, err := net.ListenUnix("unix", address)
	check(err)
	var sockets Listeners
	sockets.waiting.Store(socketKey{"p", 0}, listener)
	host, guest := net.Pipe()
	go sockets.Serve("p", guest)
	check(protocol.Write(host, 0))
	_, answerErr := protocol.Read[protocol.Error](host)
	session, err := protocol.HostSession(host)
	check(errors.Join(answerErr, err))
	defer session.Close()
	go func() {
		// Chunks have one form in both directions, so this is an echo server.
		for stream, err := session.Accept(); err == nil; stream, err = session.Accept() {
			go func() {
				defer stream.Close()
				_, _ = io.Copy(stream, stream)
			}()
		}
	}()
	dial := func() net.Conn {
		conn, err := net.DialUnix("unix", nil, address)
		check(err)
		t.Cleanup(func() { conn.Close() })
		check(conn.SetDeadline(time.Now().Add(time.Minute)))
		return conn
	}
	converse := func(conn net.Conn) {
		t.Helper()
		_, writeErr := conn.Write([]byte("x"))
		_, readErr := conn.Read(make([]byte, 1))
		check(errors.Join(writeErr, readErr))
	}
	used := dial()
	converse(used)
	for range protocol.MaxSocketConnections {
		dial()
	}
	converse(dial())
	converse(used)
}
