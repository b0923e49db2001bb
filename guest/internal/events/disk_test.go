package events

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/unit"
)

// At a GiB a second, a job on KVM could fill a small disk, delete the file and
// write again within one pause.
func TestThePauseEndsBeforeTheDiskCanFill(t *testing.T) {
	for size, want := range map[string]func(time.Duration) bool{
		"size=1m": func(pause time.Duration) bool { return pause < time.Second/1024 },
		"size=1g": func(pause time.Duration) bool { return pause == diskPause },
	} {
		dir := t.TempDir()
		unit.Check(t, unix.Mount("disk", dir, "tmpfs", 0, size))
		pause := (&disk{watch: &Watch{target: Target{Overlay: dir}}}).pause()
		if unit.Check(t, unix.Unmount(dir, 0)); !want(pause) {
			t.Errorf("with %s it pauses for %v", size, pause)
		}
	}
}
