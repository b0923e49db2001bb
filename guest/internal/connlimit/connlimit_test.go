package connlimit

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const grace = time.Second

// conn has a server that gives its slot up when it is closed.
type conn struct {
	*Slot
	closed atomic.Bool
}

func (c *conn) Close() error {
	c.closed.Store(true)
	c.Release()
	return nil
}

func admit(l *Limit) *conn {
	c := &conn{}
	c.Slot = l.Admit(c)
	return c
}

func TestOnlyTheOldestIdleConnectionMakesRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(3, grace)
		busy := admit(l)
		busy.Busy()
		older, began := admit(l), time.Now()
		time.Sleep(grace / 2)
		newer := admit(l)
		admit(l)
		if waited := time.Since(began); waited != grace || busy.closed.Load() || !older.closed.Load() || newer.closed.Load() {
			t.Errorf("after %v, closed are: busy %v, older %v, newer %v", waited, busy.closed.Load(), older.closed.Load(), newer.closed.Load())
		}
	})
}

func TestBusyConnectionsAreWaitedFor(t *testing.T) {
	for name, free := range map[string]func(*Slot){"released": (*Slot).Release, "idle again": (*Slot).Idle} {
		synctest.Test(t, func(t *testing.T) {
			l := New(1, grace)
			first, began := admit(l), time.Now()
			first.Busy()
			time.AfterFunc(time.Hour, func() { free(first.Slot) })
			admit(l)
			if waited := time.Since(began); waited < time.Hour || waited > time.Hour+grace {
				t.Errorf("%s after an hour, it was waited for %v", name, waited)
			}
		})
	}
}
