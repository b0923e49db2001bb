package monitor

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestACheckpointWaitsForCallsAndRefusesForExecs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var streams streamTracker
		leave := streams.add(protocol.StreamProcess)
		if _, err := streams.quiesce(); err == nil || !strings.Contains(err.Error(), "an exec") {
			t.Fatalf("with an exec, got %v", err)
		}
		leave()

		time.AfterFunc(2*lastingPatience, streams.add(protocol.StreamRPC))
		began := time.Now()
		resume, err := streams.quiesce()
		if check(t, err); time.Since(began) != 2*lastingPatience {
			t.Errorf("it waited for %v", time.Since(began))
		}
		entered := make(chan struct{}, 1)
		go func() { streams.add(protocol.StreamRPC)(); entered <- struct{}{} }()
		if synctest.Wait(); len(entered) > 0 {
			t.Fatal("a call began during the checkpoint")
		}
		resume()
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
