package report

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestAFullDiskLeavesRoomForTheEnd(t *testing.T) {
	data := t.TempDir()
	// The mount is this thread's alone, and the thread ends with the test.
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		t.Skipf("a small disk needs a mount namespace: %v", err)
	}
	check(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	check(t, unix.Mount("small", data, "tmpfs", 0, "size=64k"))
	defer func() { _ = unix.Unmount(data, unix.MNT_DETACH) }()
	dir := filepath.Join(data, "reports")
	recorder := NewRecorder(create(t, dir, "c"))
	if err := os.WriteFile(data+"/filler", make([]byte, 1<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatal(err)
	}
	for i := range MaxEventsPerKind {
		recorder.Event(protocol.Event{Kind: protocol.EventName, Detail: fmt.Sprint(i, strings.Repeat("x", 100))})
	}
	recorder.Event(protocol.Event{Kind: protocol.EventOOM, Command: strings.Repeat("x", maxCommand), Detail: strings.Repeat("x", 100)})
	recorder.Exit(protocol.Exit{Status: 137})
	r := read(t, dir, "c")
	if r.Outcome != Stopped || r.Cause != protocol.EventOOM || !r.Truncated || !strings.Contains(fmt.Sprint(r.Events), "data directory "+data) {
		t.Errorf("got %+v", r)
	}
	if _, err := Create(keyOf(dir, "next"), ""); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("a new journal gave %v", err)
	}
}
