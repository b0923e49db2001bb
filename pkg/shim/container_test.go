package shim

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/events"
)

func TestAnOOMIsPublishedBeforeWaitReturns(t *testing.T) {
	c := scripted(t, `echo '{"type":"oom"}'`)
	c.exited, c.init.Platform = make(chan struct{}), consoles{}
	var published atomic.Bool
	c.events.publish = func(events.Event) {
		time.Sleep(100 * time.Millisecond) // This daemon is slower than the guest.
		published.Store(true)
	}
	go func() {
		for next := range c.events.pending {
			next()
		}
	}()
	c.forwardOOMs(t.Context())
	go c.finish(t.Context(), 137, false)
	if <-c.first.ended; !published.Load() {
		t.Error("the exit has overtaken the OOM event")
	}
}
