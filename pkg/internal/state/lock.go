package state

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// ErrDeleted is for a container that was deleted by force while this process worked on it.
var ErrDeleted = fmt.Errorf("%w: it has just been deleted", ErrNotExist)

// holderPatience is how long the holder of a lock has to finish, where it must not
// be waited for. containerd gives a whole deletion 5 s.
const holderPatience = time.Second

// Lock keeps others from changing the container. Reading and signalling need no lock.
func (e *Entry) Lock() error { return e.LockContext(context.Background()) }

// LockContext is [Entry.Lock] that ends with a context. Both fail with
// [ErrNotExist] once the container is removed, whoever still has the lock.
func (e *Entry) LockContext(ctx context.Context) error {
	const longestInterval = 20 * time.Millisecond // flock itself cannot be given a deadline.
	for interval := time.Millisecond; ; interval = min(2*interval, longestInterval) {
		if locked, err := e.TryLock(); locked || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for another subcommand on container %s: %w", e.ID, context.Cause(ctx))
		case <-time.After(interval):
		}
	}
}

// TryLock takes the lock if it is free.
func (e *Entry) TryLock() (locked bool, err error) {
	err = unix.Flock(int(e.dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	switch {
	case e.Removed():
		e.Unlock()
		return false, ErrNotExist
	case errors.Is(err, unix.EWOULDBLOCK):
		return false, nil
	}
	return err == nil, os.NewSyscallError("flock", err)
}

// LockSoon takes the lock, unless its holder keeps it for more than a moment.
func (e *Entry) LockSoon() (locked bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), holderPatience)
	defer cancel()
	if err = e.LockContext(ctx); errors.Is(err, context.DeadlineExceeded) {
		return false, nil
	}
	return err == nil, err
}

// Seize is [Entry.Lock] for a forced deletion, which must not wait for a holder
// that is suspended or stuck. Such a holder keeps the lock, but is evicted: it
// can no longer save the record. It is not killed, as it may be a whole daemon.
func (e *Entry) Seize() error {
	if locked, err := e.TryLock(); locked || err != nil {
		return err
	}
	// On a disk too full for this, the holder learns of it when the folder has gone.
	_ = os.WriteFile(e.Path(evictedFile), nil, 0o600)
	_, err := e.LockSoon()
	return err
}

// Evicted tells the holder of the lock whether the container has been seized or removed.
func (e *Entry) Evicted() bool {
	_, err := os.Lstat(e.Path(evictedFile))
	return err == nil || e.Removed()
}

// OnEviction calls cancel with [ErrDeleted] soon after [Entry.Evicted] comes to hold,
// until stop is called. That must be before the entry is closed.
func (e *Entry) OnEviction(cancel context.CancelCauseFunc) (stop func()) {
	const interval = 100 * time.Millisecond // Root has only 128 inotify instances.
	stopping := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() {
		for ticks := time.Tick(interval); !e.Evicted(); {
			select {
			case <-ticks:
			case <-stopping:
				return
			}
		}
		cancel(ErrDeleted)
	})
	return sync.OnceFunc(func() {
		close(stopping)
		watching.Wait()
	})
}

// Unlock undoes Lock.
func (e *Entry) Unlock() {
	_ = unix.Flock(int(e.dir.Fd()), unix.LOCK_UN) // It fails only once closed, which unlocks too.
}
