package network

import (
	"bufio"
	"crypto/tls"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/internal/egress"
)

// hang serves a line of "echo" by sending it back, and never answers anything else.
// It returns the connections whose first line is "wait", or a request for /wait.
func (n namespace) hang(t *testing.T, address string) <-chan net.Conn {
	waiting := make(chan net.Conn, 1)
	n.serve(address, func(conn net.Conn) {
		t.Cleanup(func() { conn.Close() }) // This also keeps it from the garbage collector.
		switch line, _ := bufio.NewReader(conn).ReadString('\n'); {
		case strings.Contains(line, "wait"):
			waiting <- conn
		case strings.Contains(line, "echo"):
			_, _ = io.WriteString(conn, line)
		}
	})
	return waiting
}

func request(path string) string { return "GET /" + path + " HTTP/1.1\r\nHost: one.test\r\n\r\n" }

func wantLine(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	if line, err := bufio.NewReader(conn).ReadString('\n'); !strings.Contains(line, want) {
		t.Fatalf("got %q, %v, want %q", line, err, want)
	}
}

// outlast checks that a new connection, an idle one and a half-closed one all work
// after flood. The last two are the oldest.
func outlast(t *testing.T, connect func() net.Conn, waiting <-chan net.Conn, flood func()) {
	var clients, servers []net.Conn
	for range 2 {
		clients = append(clients, connect())
		must(io.WriteString(clients[len(clients)-1], request("wait")))
		servers = append(servers, <-waiting)
	}
	check(t, clients[0].(*net.TCPConn).CloseWrite())
	flood()
	fresh := connect()
	must(io.WriteString(fresh, request("echo")))
	wantLine(t, fresh, "echo")
	for i, server := range servers {
		must(io.WriteString(server, "at last\n"))
		wantLine(t, clients[i], "at last")
	}
}

// helloOnly gives up on a handshake as soon as it has sent its hello.
type helloOnly struct{ net.Conn }

func (helloOnly) Read([]byte) (int, error) { return 0, io.EOF }

func TestAbandonedConnectionsMakeRoom(t *testing.T) {
	bothWays(t, func(t *testing.T, uplink bool) {
		s := newSites(t, must(egress.Parse([]string{"one.test:443"})), uplink)
		waiting := s.world.hang(t, ":443")
		for _, send := range []func(net.Conn){
			func(conn net.Conn) { must(io.WriteString(conn, request("hang"))) },
			func(conn net.Conn) {
				config := &tls.Config{ServerName: "one.test", CurvePreferences: []tls.CurveID{tls.X25519}}
				_ = tls.Client(helloOnly{conn}, config).Handshake()
			},
		} {
			outlast(t, func() net.Conn { return s.connect("203.0.113.1:443") }, waiting, func() {
				for range 1100 {
					conn := must(s.guest.dial("tcp", "203.0.113.1:443"))
					send(conn)
					check(t, conn.Close())
				}
			})
		}
	})
}

func TestAbandonedForwardsMakeRoom(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	s.join(JoinOptions{Pod: true})
	waiting := s.guest.hang(t, "127.0.0.1:8080")
	go s.serveForwards()
	connect := func() net.Conn { return must(s.host.dial("tcp", "127.0.0.1:8080")) }
	outlast(t, connect, waiting, func() {
		for range 1100 {
			conn := connect()
			must(io.WriteString(conn, request("hang")))
			check(t, conn.Close())
		}
	})
	if streams := s.hostEnd.NumStreams(); streams > 2*maxForwards {
		t.Errorf("%d streams to the guest are left", streams)
	}
}
