package share

import (
	"context"
	"fmt"
	"math"

	"github.com/csbx/csbx/guest/internal/share/control"
)

const allRounds = math.MaxInt32

// Hold waits for the replayers' rounds to end, and lets none begin until release.
// The server of a clone would take the rest of a round for real calls.
func (r *Relay) Hold(ctx context.Context) (release func(), err error) {
	if err := r.rounds.Acquire(ctx, allRounds); err != nil {
		return nil, fmt.Errorf("wait for the file watchers to be woken: %w", err)
	}
	return func() { r.rounds.Release(allRounds) }, nil
}

// Detach returns when the stream has ended. The mounts stay, and their requests
// wait for the next [Relay.Attach].
func (r *Relay) Detach() error {
	_, err := r.call(context.Background(), control.Detach)
	return err
}

// CatchUp is [Relay.Sync], and also returns only when the host has heard which
// files the guest has forgotten on that account.
func (r *Relay) CatchUp(ctx context.Context) error {
	if err := r.Sync(ctx); err != nil {
		return err
	}
	_, err := r.call(ctx, control.Flush)
	return err
}
