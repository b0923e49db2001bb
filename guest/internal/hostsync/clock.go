package hostsync

import (
	"context"
	"errors"
	"time"

	"github.com/csbx/csbx/guest/internal/clock"
	"github.com/csbx/csbx/pkg/protocol"
)

// SyncClock corrects the clock by the host's.
func SyncClock(_ context.Context, request protocol.ClockRequest) (protocol.ClockResponse, error) {
	var err error
	if request.Monotonic != 0 {
		var slowdown int64
		err = clock.Step(func() (step time.Duration) {
			// In this order, a delay between the two readings only shortens a step forward.
			elapsed := clock.Monotonic() - request.Monotonic
			step, slowdown = correction(request, time.Now().Add(-elapsed))
			return step
		})
		err = errors.Join(err, clock.Slow(slowdown))
	}
	return protocol.ClockResponse{Monotonic: clock.Monotonic()}, err
}

// correction returns what to do about a clock that read then at the moment of
// the request's Monotonic: a step, or a slowdown in parts per million that
// loses its lead by the next correction. No step takes it past the host's.
func correction(request protocol.ClockRequest, then time.Time) (step time.Duration, slowdown int64) {
	switch lead := then.Sub(request.Latest); {
	case then.Before(request.Earliest), lead > 0 && request.StepBack:
		return request.Earliest.Sub(then), 0
	case lead > 0:
		return 0, min(int64(lead/(protocol.ClockInterval/1e6)), clock.MaxSlowdown)
	}
	return 0, 0
}
