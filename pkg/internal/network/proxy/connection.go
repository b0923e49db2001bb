package proxy

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/network/slots"
)

const (
	// bufferSize is that of each direction, and bounds a ClientHello or a request's head.
	bufferSize = 32 << 10
	// maxPermits bounds the names of one connection, which a review must ask for.
	maxPermits = 16

	dialPatience = 30 * time.Second
	// headStart is how long an address has before the next one is tried too.
	headStart = 300 * time.Millisecond
	// lingering is how long the guest has to close after the last byte was sent to it.
	lingering = 10 * time.Second
)

var (
	errDenied = errors.New("the egress list denies it")
	// errNameless is for all that is not a ClientHello or a request with a host's name.
	errNameless = errors.New("it states no name")
)

// connection is one of the guest's, and the one to a server that continues it.
type connection struct {
	*server
	from, to netip.AddrPort

	guest               *net.TCPConn
	fromGuest, fromPeer *bufio.Reader
	// ctx ends with the connection.
	ctx context.Context
	end context.CancelFunc

	// mu guards the setting of peer.
	mu   sync.Mutex
	peer *net.TCPConn
	// delivered says that the server has been sent all that the guest can send for
	// now, and answered that the guest has been sent all that the server will.
	delivered, answered atomic.Bool

	// asking is held from a question until it is among permits, so that no review misses it.
	asking  sync.Mutex
	permits []Question
}

func newConnection(s *server, guest *net.TCPConn, to netip.AddrPort) *connection {
	c := &connection{server: s, from: addressOf(guest.RemoteAddr()), to: to, guest: guest}
	c.ctx, c.end = context.WithCancel(context.Background())
	return c
}

// serve returns when the connection has ended.
func (c *connection) serve() {
	c.fromGuest = bufio.NewReaderSize(cutOnFailure{c.guest, c}, bufferSize)
	if err := c.dispatch(); err != nil {
		c.cut()
		return
	}
	// To close with data unread would reset what has yet to reach the guest.
	_ = errors.Join(c.guest.CloseWrite(), c.guest.SetReadDeadline(time.Now().Add(lingering)))
	_, _ = io.Copy(io.Discard, c.guest)
	c.close(false)
}

func (c *connection) dispatch() error {
	if addresses := c.permit(""); len(addresses) > 0 {
		if err := c.dial("", addresses); err != nil {
			return err
		}
		return c.relay(c.passTheRest)
	}
	c.expect(c.guest)
	first, err := c.fromGuest.Peek(1)
	switch {
	case err != nil:
		return err
	case first[0] == recordHandshake:
		return c.serveTLS()
	}
	return c.serveHTTP()
}

// expect starts a wait for something that must be read before the connection can go on.
func (c *connection) expect(from *net.TCPConn) {
	_ = from.SetReadDeadline(time.Now().Add(c.patience)) // It fails only once closed.
}

// permit returns where the connection may lead if it states name. The
// connection then rests on that answer.
func (c *connection) permit(name egress.Name) []netip.Addr {
	c.asking.Lock()
	defer c.asking.Unlock()
	question := Question{From: c.from, To: c.to, Name: string(name)}
	addresses := c.authorize(question)
	if len(addresses) > 0 && !slices.Contains(c.permits, question) {
		if len(c.permits) == maxPermits {
			return nil
		}
		c.permits = append(c.permits, question)
	}
	return addresses
}

// admit takes what a parser has found, and connects to the server if this is
// the first name. A failure to read is no denial, and is not reported as one.
func (c *connection) admit(name egress.Name, err error) error {
	var addresses []netip.Addr
	if err == nil {
		if addresses = c.permit(name); len(addresses) == 0 {
			err = errDenied
		}
	}
	switch {
	case errors.Is(err, errDenied), errors.Is(err, errNameless):
		c.authorize(Question{From: c.from, To: c.to, Name: string(name), Report: true})
	case err == nil && c.peer == nil:
		return c.dial(name, addresses)
	}
	return err
}

// review cuts the connection if an answer that it rests on has changed.
func (c *connection) review() {
	c.asking.Lock()
	defer c.asking.Unlock()
	if slices.ContainsFunc(c.permits, func(question Question) bool { return len(c.authorize(question)) == 0 }) {
		c.cut()
	}
}

func (c *connection) dial(name egress.Name, addresses []netip.Addr) error {
	peer, err := dialAny(c.ctx, addresses, c.to.Port())
	if err != nil {
		return err
	}
	c.mu.Lock()
	c.peer = peer
	c.mu.Unlock()
	c.fromPeer = bufio.NewReaderSize(cutOnFailure{peer, c}, bufferSize)
	// Later names must belong to the address that has answered.
	if reached := addressOf(peer.RemoteAddr()); reached != c.to {
		if c.to = reached; len(c.permit(name)) == 0 {
			return errDenied
		}
	}
	return c.ctx.Err()
}

// dialAny does for the client what it no longer can, since it believes itself
// connected: it moves on from an address that fails or is slow.
func dialAny(ctx context.Context, addresses []netip.Addr, port uint16) (*net.TCPConn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialPatience)
	defer cancel()
	won, failed := make(chan *net.TCPConn), make(chan error, len(addresses))
	var err error
	for pending := 0; pending+len(addresses) > 0; {
		var next <-chan time.Time
		if len(addresses) > 0 {
			go func(to netip.AddrPort) {
				conn, err := new(net.Dialer).DialContext(ctx, "tcp", to.String())
				if err != nil {
					failed <- err
					return
				}
				select {
				case won <- conn.(*net.TCPConn):
				case <-ctx.Done():
					failed <- errors.Join(ctx.Err(), conn.Close())
				}
			}(netip.AddrPortFrom(addresses[0], port))
			addresses, pending, next = addresses[1:], pending+1, time.After(headStart)
		}
		select {
		case conn := <-won:
			return conn, nil
		case err = <-failed:
			pending--
		case <-next:
		}
	}
	return nil, err
}

// relay passes all that the server sends, while send passes what the guest may.
// However that ends, answers to what was passed still arrive.
func (c *connection) relay(send func()) error {
	_ = errors.Join(c.guest.SetReadDeadline(time.Time{}), c.peer.SetReadDeadline(time.Time{}))
	var receiving sync.WaitGroup
	receiving.Go(func() {
		if pass(c.guest, c.fromPeer) != nil || c.guest.CloseWrite() != nil {
			c.cut()
		}
		c.answered.Store(true)
	})
	send()
	_ = c.peer.CloseWrite()
	c.delivered.Store(true)
	receiving.Wait()
	return nil
}

func (c *connection) passTheRest() {
	_ = c.guest.SetReadDeadline(time.Time{})
	_ = pass(c.peer, c.fromGuest) // A server that stops reading may still answer.
}

// pass copies through the reader's own buffer. Left to itself, Go would take
// another, or a pipe of a mebibyte.
func pass(to io.Writer, from *bufio.Reader) error {
	_, err := from.WriteTo(struct{ io.Writer }{to})
	return err
}

// Client implements [slots.Connection].
func (c *connection) Client() *net.TCPConn { return c.guest }

// Progress implements [slots.Connection].
func (c *connection) Progress() slots.Progress {
	switch {
	case c.answered.Load() && slots.IsClosed(c.peer):
		return slots.Finished
	case c.delivered.Load():
		return slots.Delivered
	}
	return slots.Carrying
}

// Drop implements [slots.Connection]. After a plain close, the kernel still sends
// what it has been given.
func (c *connection) Drop() { c.close(c.Progress() == slots.Carrying) }

// cut resets both sides, and drops what they have not taken.
func (c *connection) cut() { c.close(true) }

func (c *connection) close(reset bool) {
	c.end()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, side := range []*net.TCPConn{c.peer, c.guest} {
		if side == nil {
			continue
		}
		if reset {
			_ = side.SetLinger(0)
		}
		_ = side.Close()
	}
}

// cutOnFailure passes a reset on as one, so that neither side takes it for the end of the data.
type cutOnFailure struct {
	side *net.TCPConn
	of   *connection
}

func (r cutOnFailure) Read(buffer []byte) (int, error) {
	n, err := r.side.Read(buffer)
	if err != nil && !errors.Is(err, io.EOF) {
		r.of.cut()
	}
	return n, err
}

// parseHost accepts a name, and not an address in its place.
func parseHost(host string) (egress.Name, error) {
	name, err := egress.ParseName(host)
	if _, notAddress := netip.ParseAddr(string(name)); err != nil || notAddress == nil {
		return "", errNameless
	}
	return name, nil
}

// peek is r.Peek for bytes that must be there for a name to be found.
func peek(r *bufio.Reader, size int) ([]byte, error) {
	data, err := r.Peek(size)
	if errors.Is(err, bufio.ErrBufferFull) {
		err = errNameless
	}
	return data, err
}
