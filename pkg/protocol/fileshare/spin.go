package fileshare

import "time"

const (
	// spinTime is how long a frame is looked for before the thread sleeps. To wake it takes about as long.
	spinTime = 100 * time.Microsecond
	// Spinning goes on while more than two in three succeed. Otherwise it is tried once in so many waits.
	maxCredit, spinAgainAfter = 16, 64
)

// Spinner keeps an end of the stream awake for a frame that is about to come, for as long as that pays.
type Spinner struct{ credit, waits int }

// Spin calls ready until it holds or the time is up, and reports whether it has held.
func (s *Spinner) Spin(ready func() bool) bool {
	if s.waits++; s.credit <= 0 && s.waits%spinAgainAfter != 0 {
		return false
	}
	for start := time.Now(); time.Since(start) < spinTime; {
		if ready() {
			s.credit = min(s.credit+1, maxCredit)
			return true
		}
	}
	s.credit = max(s.credit-2, 0)
	return false
}
