package thread

import (
	"errors"
	"io"
	"testing"

	"golang.org/x/sys/unix"
)

func TestTheThreadIsGoneAndWasNotTheMainOne(t *testing.T) {
	for range 100 {
		var tid int
		err := Dispose(func() error {
			tid = unix.Gettid()
			return io.EOF
		})
		if !errors.Is(err, io.EOF) {
			t.Fatalf("got %v, and not the work's own error", err)
		}
		if err := unix.Tgkill(unix.Getpid(), tid, 0); !errors.Is(err, unix.ESRCH) {
			t.Fatalf("thread %d of process %d is still there (%v)", tid, unix.Getpid(), err)
		}
	}
}
