// Package retry knows which threads of the guest have been told ESTALE. The kernel
// tries a call just twice, so the second try must get whatever it finds.
package retry

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// maxThreads bounds the record, which then starts afresh.
const maxThreads = 4096

// Record is shared by all workers, since the second try may end in another. P
// identifies a name.
type Record[P comparable] struct {
	mu      sync.Mutex
	threads map[uint32]try[P]
}

type try[P comparable] struct {
	at time.Time
	// pending says that the second try has not ended yet.
	pending bool
	// missed is the missing name with which it seems to have ended. If the kernel
	// had that cached, it asks once more.
	missed P
}

// Expect notes that a thread has been told ESTALE.
func (r *Record[P]) Expect(thread uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.threads == nil || len(r.threads) >= maxThreads {
		r.threads = map[uint32]try[P]{}
	}
	r.threads[thread] = try[P]{at: time.Now(), pending: true}
}

// Demand is for the request that ends a try: an open, or the lookup of a missing
// name. It returns ESTALE unless the thread has been told that since the change.
func (r *Record[P]) Demand(thread uint32, missing P, changed time.Time) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	last, known := r.threads[thread]
	if last.pending {
		r.threads[thread] = try[P]{at: last.at, missed: missing}
		return nil
	}
	if known {
		r.threads[thread] = try[P]{at: last.at}
	}
	var none P
	if (missing == none || missing != last.missed) && last.at.Before(changed) {
		return unix.ESTALE
	}
	return nil
}

// Found follows the lookup of a name that exists.
func (r *Record[P]) Found(thread uint32, p P) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if last := r.threads[thread]; last.missed == p {
		r.threads[thread] = try[P]{at: last.at, pending: true}
	}
}
