package passthrough

import (
	"encoding/binary"
	"errors"
	"math"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Budget limits what a container may write. Zero means no limit.
type Budget struct {
	// Bytes counts what is written, by how much files grow, extended attributes
	// and new inodes. Deleting gives nothing back.
	Bytes          int64
	BytesPerSecond int64
}

const (
	blockSize = 4096
	inodeCost = blockSize
	// rateBurst is how much unused time a writer may make up for.
	rateBurst = 100 * time.Millisecond
)

// account is what an owner has used of its budget.
type account struct {
	Budget
	// mu guards the rest, since the exports may be in several lanes.
	mu    sync.Mutex
	spent int64
	// paidUntil is when the rate has allowed for all that was written.
	paidUntil time.Time
	// The guest hears of a process's refusals once in a while, not of each.
	refusedPID uint32
	refusedAt  time.Time
}

func (s *Server) openAccount(owner string, b Budget) error {
	if b.Bytes < 0 || b.BytesPerSecond < 0 {
		return errors.New("a write budget cannot be negative")
	}
	if s.accounts[owner] == nil {
		s.accounts[owner] = &account{Budget: b}
	}
	if s.accounts[owner].Budget != b {
		return errors.New("a container's writable mounts must all have the same write budget")
	}
	return nil
}

// choosePayer needs the server's lock.
func (s *Server) choosePayer(t *tree) {
	if t.key.budgeted {
		t.payer.Store(s.accounts[t.claims[0].owner])
	}
}

// paying runs change if the budget covers cost, and charges it if that succeeds.
func (e *export) paying(r *request, cost int64, change func() error) error {
	t := r.node.tree
	a := t.payer.Load()
	if a == nil || a.Bytes == 0 {
		return change()
	}
	covered, report := a.reserve(cost, r.PID)
	if report {
		pid := binary.LittleEndian.AppendUint32(nil, r.PID)
		e.notices = fileshare.Frame{Kind: fileshare.KindFull, Export: t.id, Payload: pid}.Append(e.notices)
		// The reply follows the report, so that the process cannot exit first.
		r.due = time.Now()
	}
	if !covered {
		return unix.ENOSPC
	}
	err := change()
	if err != nil {
		a.charge(-cost)
	}
	return err
}

// reserve charges cost if the budget covers it, or says whether to report that
// it does not.
func (a *account) reserve(cost int64, pid uint32) (covered, report bool) {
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

func (a *account) charge(cost int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.spent += min(cost, math.MaxInt64-a.spent)
}

// payForBlocks charges for what a write of size bytes allocated beyond the paid
// amount: one byte in a hole takes a block. More than the two blocks at its ends
// is the file system's own guesswork, and temporary.
func (t *tree) payForBlocks(paid, size, allocated int64) {
	if a := t.payer.Load(); a != nil && a.Bytes > 0 {
		a.charge(max(min(allocated, size+2*blockSize)-paid, 0))
	}
}

// pace returns when a write of size bytes may be answered, or zero for now.
func (t *tree) pace(size int64) time.Time {
	a := t.payer.Load()
	if a == nil || a.BytesPerSecond == 0 {
		return time.Time{}
	}
	return a.pace(size, time.Now())
}

func (a *account) pace(size int64, now time.Time) time.Time {
	a.mu.Lock()
	defer a.mu.Unlock()
	if earliest := now.Add(-rateBurst); a.paidUntil.Before(earliest) {
		a.paidUntil = earliest
	}
	a.paidUntil = a.paidUntil.Add(time.Duration(size * int64(time.Second) / a.BytesPerSecond))
	if !a.paidUntil.After(now) {
		return time.Time{}
	}
	return a.paidUntil
}
