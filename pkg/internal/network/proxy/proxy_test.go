package proxy

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/slots"
	"github.com/csbx/csbx/pkg/protocol"
)

// patience bounds every wait. Nothing should come near it.
const patience = 30 * time.Second

func must[Value any](value Value, err error) Value {
	if err != nil {
		panic(err)
	}
	return value
}

// rig is a proxy between two listeners on loopback, which allows one.test and two.test.
type rig struct {
	*server
	t           *testing.T
	entry, site *net.TCPListener
	// reports gets each denied name, or "" for none.
	reports chan string
}

func listen(t *testing.T, address string) *net.TCPListener {
	listener := must(net.Listen("tcp", address)).(*net.TCPListener)
	t.Cleanup(func() { listener.Close() })
	must(0, listener.SetDeadline(time.Now().Add(patience)))
	return listener
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, entry: listen(t, "127.0.0.1:0"), site: listen(t, "127.0.0.1:0"), reports: make(chan string, 10)}
	r.server = newServer(func(question Question) []netip.Addr {
		if question.Name == "one.test" || question.Name == "two.test" {
			return []netip.Addr{question.To.Addr()}
		}
		if question.Report {
			r.reports <- question.Name
		}
		return nil
	}, nil)
	return r
}

func (r *rig) track(conn net.Conn) *net.TCPConn {
	r.t.Cleanup(func() { conn.Close() })
	must(0, conn.SetDeadline(time.Now().Add(patience)))
	return conn.(*net.TCPConn)
}

// connect returns the guest's end of a connection that is checked.
func (r *rig) connect() *net.TCPConn {
	guest := r.track(must(net.Dial("tcp", r.entry.Addr().String())))
	r.carry(must(r.entry.AcceptTCP()), addressOf(r.site.Addr()))
	return guest
}

// accept returns the site's end.
func (r *rig) accept() *net.TCPConn { return r.track(must(r.site.Accept())) }

func (r *rig) wantReport(want string) {
	r.t.Helper()
	select {
	case got := <-r.reports:
		if got != want {
			r.t.Errorf("reported %q, want %q", got, want)
		}
	case <-time.After(patience):
		r.t.Errorf("%q was not reported", want)
	}
}

// wantNoDial is for when the guest has been refused.
func (r *rig) wantNoDial() {
	r.t.Helper()
	marker := r.track(must(net.Dial("tcp", r.site.Addr().String())))
	if r.accept().RemoteAddr().String() != marker.LocalAddr().String() {
		r.t.Error("the site was dialled")
	}
}

func send(conn net.Conn, text string) { must(io.WriteString(conn, text)) }

func receive(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(conn, got); string(got) != want {
		t.Fatalf("received %q, %v, want %q", got[:n], err, want)
	}
}

func receiveAll(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	if got, err := io.ReadAll(conn); string(got) != want || err != nil {
		t.Errorf("received %q, %v, want %q", got, err, want)
	}
}

func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if got, err := io.ReadAll(conn); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("received %.100q, %v, want a reset", got, err)
	}
}

func reader(data string) *bufio.Reader {
	return bufio.NewReaderSize(strings.NewReader(data), bufferSize)
}

func TestASlowStartIsCut(t *testing.T) {
	for _, start := range []string{"", "GET / HTTP/1.1\r\nHost: one.test\r\n", hello("one.test")[:100]} {
		r := newRig(t)
		r.patience = 50 * time.Millisecond
		guest := r.connect()
		send(guest, start)
		wantReset(t, guest)
		r.wantNoDial()
	}
}

func TestOtherProtocolsAreCutAtOnce(t *testing.T) {
	for _, start := range []string{"SSH-2", "\x00", "PRI * HTTP/2.0\r\n", "GET /\r\n", "EHLO one.test\r\n"} {
		r := newRig(t)
		guest := r.connect()
		send(guest, start)
		wantReset(t, guest)
		r.wantReport("")
		r.wantNoDial()
	}
}

func TestAResetIsNotAnEnd(t *testing.T) {
	r := newRig(t)
	guest := r.connect()
	send(guest, get)
	site := r.accept()
	receive(t, site, get)
	must(0, errors.Join(site.SetLinger(0), site.Close()))
	wantReset(t, guest)
}

func TestAnotherAddressOfTheNameIsTried(t *testing.T) {
	r := newRig(t)
	r.site = listen(t, "127.0.0.2:0")
	authorize := r.authorize
	r.authorize = func(question Question) []netip.Addr {
		if addresses := authorize(question); addresses != nil {
			return []netip.Addr{netip.MustParseAddr("127.0.0.3"), addresses[0]}
		}
		return nil
	}
	send(r.connect(), get)
	receive(t, r.accept(), get)
}

func TestConnectionsAreBounded(t *testing.T) {
	r := newRig(t)
	r.slots = slots.New(1, func() ([]protocol.Connection, error) { return nil, nil })
	asked := make(chan netip.AddrPort, 2)
	r.authorize = func(question Question) []netip.Addr { asked <- question.From; return nil }
	go r.server.accept(r.entry)
	first := r.track(must(net.Dial("tcp", r.entry.Addr().String())))
	<-asked
	r.track(must(net.Dial("tcp", r.entry.Addr().String())))
	select {
	case <-asked:
		t.Fatal("a second connection was served")
	case <-time.After(100 * time.Millisecond):
	}
	first.Close()
	<-asked
}
