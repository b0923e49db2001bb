// Package slots bounds the TCP connections that a relay carries, and keeps those
// that nobody waits on from shutting out new ones.
//
// A relay sees the same FIN from a client that has closed its socket as from one
// that has only finished sending, so it waits for the server, which may hang. When
// every slot is taken, a table therefore asks the client's kernel which is which.
package slots

import (
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// recheckInterval is how often a full table looks for a slot. A socket that
	// is closed after its FIN raises no event.
	recheckInterval = 500 * time.Millisecond
	// stallPatience is how long a server has to take what a client left behind.
	stallPatience = 3 * time.Second
)

// Progress is how far a connection has come.
type Progress int

const (
	// Carrying says that some of the client's bytes may still be on their way.
	Carrying Progress = iota
	// Delivered says that the server has been sent all that the client sent.
	Delivered
	// Finished says that the server has gone, and the client has been sent all.
	Finished
)

// Connection is one that a relay carries.
type Connection interface {
	Client() *net.TCPConn
	Progress() Progress
	// Drop makes the relay end it soon.
	Drop()
}

// Table holds the connections of one relay.
type Table struct {
	// held returns the connections that a process has open at the clients' end.
	held  func() ([]protocol.Connection, error)
	taken chan struct{}

	// reclaiming is held during a search for a slot, and guards surveyed and the
	// fields of each slot.
	reclaiming sync.Mutex
	surveyed   time.Time

	mu    sync.Mutex
	slots map[*slot]bool
}

type slot struct {
	Connection
	admitted           time.Time
	abandoned, dropped bool
}

// New returns a table with size slots. It calls held only when it is full.
func New(size int, held func() ([]protocol.Connection, error)) *Table {
	return &Table{held: held, taken: make(chan struct{}, size), slots: map[*slot]bool{}}
}

// Take waits for a slot. It never drops a connection that both ends still hold.
func (t *Table) Take(c Connection) (release func()) {
	t.awaitRoom()
	s := &slot{Connection: c, admitted: time.Now()}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.slots[s] = true
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.slots, s)
		<-t.taken
	}
}

func (t *Table) awaitRoom() {
	select {
	case t.taken <- struct{}{}:
		return
	default:
	}
	for {
		t.reclaim()
		select {
		case t.taken <- struct{}{}:
			return
		case <-time.After(recheckInterval):
		}
	}
}

// Connections returns those that have a slot.
func (t *Table) Connections() (all []Connection) {
	for _, s := range t.snapshot() {
		all = append(all, s.Connection)
	}
	return all
}

func (t *Table) snapshot() []*slot {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.slots))
}

// reclaim drops one connection, if there is one that nobody waits on.
func (t *Table) reclaim() {
	t.reclaiming.Lock()
	defer t.reclaiming.Unlock()
	slots := slices.DeleteFunc(t.snapshot(), func(s *slot) bool { return s.dropped })
	chosen := withNothingToLose(slots)
	if chosen == nil && time.Since(t.surveyed) >= recheckInterval {
		t.survey(slots)
		t.surveyed, chosen = time.Now(), withNothingToLose(slots)
	}
	if chosen == nil {
		chosen = longestStalled(slots)
	}
	if chosen != nil {
		chosen.dropped = true
		chosen.Drop()
	}
}

// survey marks the connections that their client has closed. The list lacks the
// sockets of a nested network namespace, so it is trusted only where the relay's
// own socket allows for a close: it has had a FIN, or one may wait behind unread data.
func (t *Table) survey(slots []*slot) {
	suspects := map[protocol.Connection]*slot{}
	for _, s := range slots {
		switch socket := inspect(s.Client()); {
		case s.abandoned:
		case socket.state == unix.BPF_TCP_CLOSE:
			s.abandoned = true
		case socket.state == unix.BPF_TCP_CLOSE_WAIT, socket.unread:
			suspects[protocol.Connection{Local: addressOf(s.Client().RemoteAddr()), Remote: addressOf(s.Client().LocalAddr())}] = s
		}
	}
	if len(suspects) == 0 {
		return
	}
	held, err := t.held()
	if err != nil {
		return // Keepalive probes find a closed socket too, after a minute or so.
	}
	for _, open := range held {
		delete(suspects, open)
	}
	for _, s := range suspects {
		s.abandoned = true
	}
}

func withNothingToLose(slots []*slot) *slot {
	for _, s := range slots {
		if progress := s.Progress(); progress == Finished || progress == Delivered && s.abandoned {
			return s
		}
	}
	return nil
}

func longestStalled(slots []*slot) (chosen *slot) {
	longest := stallPatience
	for _, s := range slots {
		if !s.abandoned {
			continue
		}
		if stalled := min(inspect(s.Client()).silence, time.Since(s.admitted)); stalled >= longest {
			chosen, longest = s, stalled
		}
	}
	return chosen
}

// IsClosed reports whether a connection has been reset, or has ended both ways.
func IsClosed(conn *net.TCPConn) bool { return inspect(conn).state == unix.BPF_TCP_CLOSE }

// socketState is what the kernel says of a socket.
type socketState struct {
	state  uint8
	unread bool
	// silence is the time since it last received data.
	silence time.Duration
}

// inspect returns the zero value for a connection that the relay has closed.
func inspect(conn *net.TCPConn) (socket socketState) {
	raw, _ := conn.SyscallConn() // It fails only for a nil connection.
	_ = raw.Control(func(fd uintptr) {
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			// The first number of SO_MEMINFO is the size of the receive queue.
			queued, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MEMINFO)
			socket = socketState{info.State, queued > 0, time.Duration(info.Last_data_recv) * time.Millisecond}
		}
	})
	return socket
}

func addressOf(address net.Addr) netip.AddrPort {
	end := address.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(end.Addr().Unmap(), end.Port())
}
