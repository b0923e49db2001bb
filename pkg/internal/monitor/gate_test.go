package monitor

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestTheGateWaitsForCallsAndRefusesForExecs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g gate
		leave := g.enter(protocol.StreamProcess)
		if _, err := g.close(); err == nil || !strings.Contains(err.Error(), "an exec") {
			t.Fatalf("with an exec, got %v", err)
		}
		leave()

		time.AfterFunc(2*lastingPatience, g.enter(protocol.StreamRPC))
		began := time.Now()
		open, err := g.close()
		if check(t, err); time.Since(began) != 2*lastingPatience {
			t.Errorf("it closed after %v", time.Since(began))
		}
		entered := make(chan struct{}, 1)
		go func() { g.enter(protocol.StreamRPC)(); entered <- struct{}{} }()
		if synctest.Wait(); len(entered) > 0 {
			t.Fatal("a call has passed the closed gate")
		}
		open()
		<-entered
	})
}

func TestTheWallClockStandsStillWithTheVM(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWallClock(time.Minute)
		w.run()
		time.Sleep(20 * time.Second)
		if left := w.stop(); left != 40*time.Second {
			t.Errorf("%v are left", left)
		}
		time.Sleep(time.Hour)
		w.run()
		began := time.Now()
		if <-w.overdue; time.Since(began) != 40*time.Second+wallClockGrace {
			t.Errorf("it ran out after %v", time.Since(began))
		}
	})
}
