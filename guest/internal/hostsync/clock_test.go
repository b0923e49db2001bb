package hostsync

import (
	"testing"
	"time"

	"github.com/csbx/csbx/guest/internal/clock"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestClockCorrection(t *testing.T) {
	const roundTrip = 10 * time.Millisecond
	host := time.Unix(1_800_000_000, 0)
	for name, c := range map[string]struct {
		guest    time.Duration
		stepBack bool
		step     time.Duration
		slowdown int64
	}{
		"behind":                      {guest: -time.Hour, step: time.Hour},
		"within the round trip":       {guest: roundTrip / 2, stepBack: true},
		"drifted ahead":               {guest: roundTrip + 6*time.Millisecond, slowdown: 100},
		"far ahead":                   {guest: 24 * time.Hour, slowdown: clock.MaxSlowdown},
		"ahead of a host set back":    {guest: time.Hour, stepBack: true, step: -time.Hour},
		"behind even a host set back": {guest: -time.Second, stepBack: true, step: time.Second},
	} {
		request := protocol.ClockRequest{Earliest: host, Latest: host.Add(roundTrip), StepBack: c.stepBack}
		if step, slowdown := correction(request, host.Add(c.guest)); step != c.step || slowdown != c.slowdown {
			t.Errorf("%s: got a step of %v and a slowdown of %d", name, step, slowdown)
		}
	}
}
