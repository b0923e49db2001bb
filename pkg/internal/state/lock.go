package state

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// holderPatience is how long the holder of a lock has to finish, where it must not
// be waited for. containerd gives a whole deletion 5 s.
const holderPatience = time.Second

// Lock keeps others from changing the record. Reading and signalling need no lock. It
// fails with [ErrNotExist] once the container is removed, whoever still has the lock.
func (f *file) Lock(ctx context.Context) error {
	const longestInterval = 20 * time.Millisecond // flock itself cannot be given a deadline.
	for interval := time.Millisecond; ; interval = min(2*interval, longestInterval) {
		if locked, err := f.TryLock(); locked || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for another subcommand on container %s: %w", f.id, context.Cause(ctx))
		case <-time.After(interval):
		}
	}
}

// TryLock takes the lock if it is free.
func (f *file) TryLock() (locked bool, err error) {
	if f.lock == nil {
		f.lock, err = os.OpenFile(f.Path(sandboxLock), os.O_RDONLY|os.O_CREATE, 0o600)
	}
	if err == nil {
		err = os.NewSyscallError("flock", unix.Flock(int(f.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB))
	}
	switch {
	case f.Removed():
		f.Unlock()
		return false, ErrNotExist
	case errors.Is(err, unix.EWOULDBLOCK):
		return false, nil
	}
	return err == nil, err
}

// LockSoon takes the lock, unless its holder keeps it for more than a moment.
func (f *file) LockSoon() (locked bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), holderPatience)
	defer cancel()
	if err = f.Lock(ctx); errors.Is(err, context.DeadlineExceeded) {
		return false, nil
	}
	return err == nil, err
}

// Seize is Lock for a forced deletion, which must not wait for a holder
// that is suspended or stuck. Such a holder keeps the lock, but is evicted: it
// can no longer save the record. It is not killed, as it may be a whole daemon.
func (e *ContainerEntry) Seize() error {
	if locked, err := e.TryLock(); locked || err != nil {
		return err
	}
	// On a disk too full for this, the holder learns of it when the directory has gone.
	_ = os.WriteFile(e.Path(evictedFile), nil, 0o600)
	_, err := e.LockSoon()
	return err
}

// Unlock undoes Lock.
func (f *file) Unlock() {
	_ = unix.Flock(int(f.lock.Fd()), unix.LOCK_UN) // It fails only once closed, which unlocks too.
}
