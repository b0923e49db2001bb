package retry

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestAThreadIsToldOnceOfEachChange(t *testing.T) {
	var r Record[string]
	before, after := time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
	demand := func(what string, thread uint32, missing string, changed time.Time, want error) {
		if got := r.Demand(thread, missing, changed); !errors.Is(got, want) {
			t.Errorf("%s: got %v, want %v", what, got, want)
		}
	}
	demand("with no change", 1, "", time.Time{}, nil)
	demand("the first try", 1, "", before, unix.ESTALE)
	r.Expect(1)
	demand("another thread", 2, "", before, unix.ESTALE)
	demand("the second try, whatever has changed", 1, "name", after, nil)
	demand("the kernel asks for that name once more", 1, "name", after, nil)
	demand("a later call", 1, "", before, nil)
	demand("a later change", 1, "", after, unix.ESTALE)
}
