// Package connlimit bounds the connections that a workload has the agent serve, in
// such a way that idle ones cannot keep others out.
package connlimit

import (
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// Limit is the slots of one listener.
type Limit struct {
	size  int
	grace time.Duration

	mu    sync.Mutex // Guards the rest, and each slot's idleSince.
	slots map[*Slot]struct{}
	// changed is closed and replaced when a slot is released or becomes idle.
	changed chan struct{}
}

// New returns a limit of size connections. When another is waiting, the one that has
// been idle for longest is closed, once that is as long as grace.
func New(size int, grace time.Duration) *Limit {
	return &Limit{size: size, grace: grace, slots: map[*Slot]struct{}{}, changed: make(chan struct{})}
}

// Serve gives each connection that accept returns a slot and a goroutine, until the
// listener is closed.
func Serve[Conn io.Closer](l *Limit, accept func() (Conn, error), serve func(Conn, *Slot)) {
	for {
		conn, err := accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // Memory or descriptors are short, and no event tells of more.
			continue
		}
		slot := l.Admit(conn)
		go func() {
			defer slot.Release()
			serve(conn, slot)
		}()
	}
}

// Slot is one connection's.
type Slot struct {
	limit *Limit
	conn  io.Closer
	// idleSince is zero while the connection is busy.
	idleSince time.Time
}

// Admit waits for a slot. The connection starts out idle.
func (l *Limit) Admit(conn io.Closer) *Slot {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.slots) >= l.size {
		l.makeRoom()
	}
	slot := &Slot{limit: l, conn: conn}
	l.slots[slot] = struct{}{}
	slot.becomeIdle()
	return slot
}

// makeRoom closes a connection if one is due, and waits until it is time to look
// again. It is called with mu held.
func (l *Limit) makeRoom() {
	var oldest *Slot
	for slot := range l.slots {
		if !slot.idleSince.IsZero() && (oldest == nil || slot.idleSince.Before(oldest.idleSince)) {
			oldest = slot
		}
	}
	changed, due := l.changed, (<-chan time.Time)(nil)
	var overdue io.Closer
	if oldest != nil {
		if left := l.grace - time.Since(oldest.idleSince); left > 0 {
			due = time.After(left)
		} else {
			overdue, oldest.idleSince = oldest.conn, time.Time{}
		}
	}
	l.mu.Unlock()
	defer l.mu.Lock()
	if overdue != nil {
		overdue.Close() // Whoever serves it then releases the slot.
		due = time.After(l.grace)
	}
	select {
	case <-changed:
	case <-due:
	}
}

// Busy keeps the connection from being closed for another's sake.
func (s *Slot) Busy() {
	s.limit.mu.Lock()
	defer s.limit.mu.Unlock()
	s.idleSince = time.Time{}
}

// Idle undoes Busy.
func (s *Slot) Idle() {
	s.limit.mu.Lock()
	defer s.limit.mu.Unlock()
	s.becomeIdle()
}

// Release gives the slot up. It may be called again.
func (s *Slot) Release() {
	s.limit.mu.Lock()
	defer s.limit.mu.Unlock()
	delete(s.limit.slots, s)
	s.limit.notify()
}

func (s *Slot) becomeIdle() {
	s.idleSince = time.Now()
	s.limit.notify()
}

func (l *Limit) notify() {
	close(l.changed)
	l.changed = make(chan struct{})
}
