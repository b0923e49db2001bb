// Package budget limits how much of the host's disk a container holds, and how fast it writes.
package budget

import (
	"math"
	"sync"
	"time"

	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
)

// Budget limits what a container may write. Zero means no limit.
type Budget struct {
	// Bytes bounds what the container has added to files, for as long as they exist.
	Bytes          int64
	BytesPerSecond int64
	IOPS           int64
}

const (
	// maxFiles bounds the files that an account lists, whatever its size.
	maxFiles = 1 << 20
	// rateBurst is how much unused time a writer may make up for.
	rateBurst = 100 * time.Millisecond
)

// Account is what a container has used of its budget. It lists what was paid for each
// file, since only that may be given back: to delete another's file need not free any room.
type Account struct {
	Budget
	// mu guards the rest, since the exports may have several workers.
	mu    sync.Mutex
	spent int64
	files map[File]Usage
	// These two are when each rate has allowed for all that was done.
	bytesPaid, operationsPaid time.Time
	// The guest hears of a process's refusals once in a while, not of each.
	refusedPID uint32
	refusedAt  time.Time
}

// Open returns an account with nothing spent.
func Open(b Budget) *Account { return &Account{Budget: b, files: map[File]Usage{}} }

// Cost returns what it would cost to add to a file.
func (a *Account) Cost(f File, growth Usage) int64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.files[f].plus(growth).Bytes() - a.files[f].Bytes()
}

// Reserve spends cost if the budget covers it. [Account.Charge] gives it back.
func (a *Account) Reserve(cost int64) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if cost > 0 && a.Bytes > 0 && (cost > a.Bytes-a.spent || len(a.files) >= maxFiles) {
		return false
	}
	a.spent = sum(a.spent, cost)
	return true
}

// ShouldReport says whether a process's refusal is news.
func (a *Account) ShouldReport(pid uint32) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if pid == a.refusedPID && time.Since(a.refusedAt) <= time.Second {
		return false
	}
	a.refusedPID, a.refusedAt = pid, time.Now()
	return true
}

// Charge adds to what has been spent, for no file and whatever is left.
func (a *Account) Charge(cost int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.spent = sum(a.spent, cost)
}

// Add records that a file has grown or shrunk, whatever is left.
func (a *Account) Add(f File, growth Usage) {
	a.mu.Lock()
	defer a.mu.Unlock()
	before := a.files[f]
	a.files[f] = before.plus(growth)
	a.spent = sum(a.spent, a.files[f].Bytes()-before.Bytes())
}

// Holds reports whether the account lists a file.
func (a *Account) Holds(f File) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	_, listed := a.files[f]
	return listed
}

// Free gives back and returns what was paid for a file.
func (a *Account) Free(f File) Usage {
	a.mu.Lock()
	defer a.mu.Unlock()
	paid := a.files[f]
	delete(a.files, f)
	a.spent = sum(a.spent, -paid.Bytes())
	return paid
}

// Room returns the bytes that are left, which are negative if the account is overdrawn, and
// the number of files. Without a limit they mean nothing.
func (a *Account) Room() (bytes, files int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	bytes = a.Bytes - a.spent
	return bytes, max(min(bytes/BlockSize, int64(maxFiles-len(a.files))), 0)
}

// Save returns the account for a checkpoint.
func (a *Account) Save() saved.Account {
	a.mu.Lock()
	defer a.mu.Unlock()
	record := saved.Account{Spent: a.spent}
	for f, u := range a.files {
		record.Files = append(record.Files, saved.Charge{File: saved.File(f), Length: u.Length, Blocks: u.Blocks, Other: u.Other})
	}
	return record
}

// Load is the reverse of [Account.Save].
func (a *Account) Load(record saved.Account) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.spent = record.Spent
	for _, c := range record.Files {
		a.files[File(c.File)] = Usage{Length: c.Length, Blocks: c.Blocks, Other: c.Other}
	}
}

// Pace returns when the request that did this much may be answered, or zero for now.
func (a *Account) Pace(bytes, operations int64) (due time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	pace := func(paid *time.Time, amount, perSecond int64) {
		if amount == 0 || perSecond == 0 {
			return
		}
		if earliest := now.Add(-rateBurst); paid.Before(earliest) {
			*paid = earliest
		}
		const longest = float64(math.MaxInt64 / 2)
		*paid = paid.Add(time.Duration(min(float64(amount)*float64(time.Second)/float64(perSecond), longest)))
		if paid.After(now) && paid.After(due) {
			due = *paid
		}
	}
	pace(&a.bytesPaid, bytes, a.BytesPerSecond)
	pace(&a.operationsPaid, operations, a.IOPS)
	return due
}
