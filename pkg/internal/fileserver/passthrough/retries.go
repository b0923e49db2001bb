package passthrough

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// retries knows which threads of the guest have been told ESTALE. The kernel tries
// a call just twice, so the second try must get whatever it finds. It may end in
// another lane.
type retries struct {
	mu      sync.Mutex
	threads map[uint32]retry
}

type retry struct {
	at time.Time
	// pending says that the second try has not ended yet.
	pending bool
	// missed is the missing name with which it seems to have ended. If the kernel
	// had that cached, it asks once more.
	missed place
}

func (rs *retries) expect(thread uint32) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.threads == nil || len(rs.threads) >= maxRetrying {
		rs.threads = map[uint32]retry{}
	}
	rs.threads[thread] = retry{at: time.Now(), pending: true}
}

// demand is for the request that ends a try: an open, or the lookup of a missing
// name. It returns ESTALE unless the thread has been told that since the changes.
func (rs *retries) demand(thread uint32, missing place, changes ...time.Time) error {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	last, known := rs.threads[thread]
	if last.pending {
		rs.threads[thread] = retry{at: last.at, missed: missing}
		return nil
	}
	if known {
		rs.threads[thread] = retry{at: last.at}
	}
	if (missing.dir == nil || missing != last.missed) && slices.ContainsFunc(changes, last.at.Before) {
		return unix.ESTALE
	}
	return nil
}

// found follows the lookup of a name that exists.
func (rs *retries) found(thread uint32, p place) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if last := rs.threads[thread]; last.missed == p {
		rs.threads[thread] = retry{at: last.at, pending: true}
	}
}
