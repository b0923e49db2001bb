// Package budget limits how much a container writes, and how fast.
package budget

import (
	"math"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Budget limits what a container may write. Zero means no limit.
type Budget struct {
	// Bytes counts what is written, by how much files grow, extended attributes
	// and new inodes. Deleting gives nothing back.
	Bytes          int64
	BytesPerSecond int64
	IOPS           int64
}

const (
	// BlockSize is the least that a file grows by on disk.
	BlockSize = 4096
	// rateBurst is how much unused time a writer may make up for.
	rateBurst = 100 * time.Millisecond
)

// Account is what a container has used of its budget. A nil one has no limits.
type Account struct {
	Budget
	// mu guards the rest, since the exports may have several workers.
	mu    sync.Mutex
	spent int64
	// paidUntil is when the rate has allowed for all that was written.
	paidUntil time.Time
	// The guest hears of a process's refusals once in a while, not of each.
	refusedPID uint32
	refusedAt  time.Time
}

// Spend runs change for a process if the budget covers cost, and charges it if that
// succeeds. Otherwise it fails with ENOSPC, and says whether to report that.
func (a *Account) Spend(cost int64, pid uint32, change func() error) (report bool, err error) {
	if a == nil || a.Bytes == 0 {
		return false, change()
	}
	if covered, report := a.reserve(cost, pid); !covered {
		return report, unix.ENOSPC
	}
	if err = change(); err != nil {
		a.Charge(-cost)
	}
	return false, err
}

// reserve charges cost if the budget covers it, or says whether to report that
// it does not.
func (a *Account) reserve(cost int64, pid uint32) (covered, report bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if cost <= max(a.Bytes-a.spent, 0) {
		a.spent += cost
		return true, false
	}
	if report = pid != a.refusedPID || time.Since(a.refusedAt) > time.Second; report {
		a.refusedPID, a.refusedAt = pid, time.Now()
	}
	return false, report
}

// Charge adds to what has been spent, whatever is left.
func (a *Account) Charge(cost int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.spent += min(cost, math.MaxInt64-a.spent)
}

// Spent returns how much of the budget is gone.
func (a *Account) Spent() int64 {
	if a == nil {
		return 0
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.spent
}

// ChargeBlocks charges for what a write of size bytes allocated beyond the paid
// amount: one byte in a hole takes a block. More than the two blocks at its ends
// is the file system's own guesswork, and temporary.
func (a *Account) ChargeBlocks(paid, size, allocated int64) {
	if a != nil && a.Bytes > 0 {
		a.Charge(max(min(allocated, size+2*BlockSize)-paid, 0))
	}
}

// Pace returns when a write of size bytes may be answered, or zero for now.
func (a *Account) Pace(size int64) time.Time {
	if a == nil || a.BytesPerSecond == 0 {
		return time.Time{}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	if earliest := now.Add(-rateBurst); a.paidUntil.Before(earliest) {
		a.paidUntil = earliest
	}
	a.paidUntil = a.paidUntil.Add(time.Duration(size * int64(time.Second) / a.BytesPerSecond))
	if !a.paidUntil.After(now) {
		return time.Time{}
	}
	return a.paidUntil
}
