package fileshare

import "testing"

func TestSpinningStopsWhenItDoesNotPayAndIsTriedAgain(t *testing.T) {
	s := Spinner{credit: maxCredit}
	// tries counts the waits that spin. One that loses the processor at once does not show.
	tries := func(waits int, ready bool) (n int) {
		for range waits {
			tried := 0
			s.Spin(func() bool { tried = 1; return ready })
			n += tried
		}
		return n
	}
	if n := tries(10*spinAgainAfter, false); n > maxCredit/2+10 {
		t.Errorf("%d of %d waits spun in vain", n, 10*spinAgainAfter)
	}
	if n := tries(100*spinAgainAfter, true); n < 50*spinAgainAfter {
		t.Errorf("only %d of %d waits spun, though each would have paid", n, 100*spinAgainAfter)
	}
}
