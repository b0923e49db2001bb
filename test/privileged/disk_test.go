package privileged

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/internal/fixture"
)

const store = "/var/lib/docker"

// withStore makes a privileged job that works in the volume.
func withStore(t *testing.T, volume, script string) *fixture.Bundle {
	t.Helper()
	b := newJob(t, fixture.Busybox, "sh", "-ec", script)
	b.Bind(volume, store)
	b.Spec.Process.Cwd = store
	return b
}

func imageMiB(t *testing.T, volume string) int64 {
	t.Helper()
	var stat unix.Stat_t
	fixture.Check(t, unix.Stat(filepath.Join(volume, protocol.DiskImage), &stat))
	return stat.Blocks >> 11
}

func TestAVolumesFileSystemLastsAndShrinks(t *testing.T) {
	fixture.Long(t)
	volume := t.TempDir()
	fixture.Check(t, os.MkdirAll(volume+"/from/image", 0o750))
	fixture.Check(t, os.Chown(volume, 7, 8))
	first := withStore(t, volume, `
		mkdir lower upper work top; mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work top
		echo kept >top/synced; yes | head -c 32m >large; sync; echo ready
		while :; do mkdir -p busy/$$; cp /bin/busybox busy/$$; mv busy/$$ busy/old; rm -r busy/old; sleep 1; done`)
	running := first.Start()
	running.AwaitOutput("ready")
	expectOutput(t, first, "stat -c %u:%g .; stat -c %a from/image; test ! -e lost+found", "7:8\n750")
	if names, err := os.ReadDir(volume); err != nil || len(names) != 1 || imageMiB(t, volume) < 32 {
		t.Errorf("the volume has %v (%v), of %d MiB", names, err, imageMiB(t, volume))
	}

	second := withStore(t, volume, "cat upper/synced; yes | head -c 32m | cmp - large; rm -rf large busy; echo unsynced >last")
	fixture.ExpectRefusal(t, second.Run(), "another container is using it")
	expectOutput(t, first, "echo paused >>top/synced", "")
	first.Must("pause", first.ID)
	fixture.Check(t, unix.Kill(running.PID, unix.SIGKILL))
	running.Wait()
	full := imageMiB(t, volume)
	fixture.Expect(t, "after a killed VM", second.Run(), fixture.Result{Stdout: "kept\npaused\n"})
	if left := imageMiB(t, volume); left > full-30 {
		t.Errorf("of %d MiB the image still takes %d", full, left)
	}

	// It is the guest that checks the image, and never the host.
	checker := fixture.New(t, fixture.CI, "sh", "-ec", "e2fsck -fn $0 >&2; debugfs -R 'cat last' $0", "/v/"+protocol.DiskImage)
	checker.Bind(volume, "/v", "ro")
	if got := checker.Run(); got.Status != 0 || got.Stdout != "unsynced\n" || strings.Contains(got.Stderr, "journal") {
		t.Errorf("after an ordinary end: %v", got)
	}
}

func TestAVolumeWithOtherFilesIsSharedAsItIs(t *testing.T) {
	volume := t.TempDir()
	fixture.WriteFile(t, volume+"/old", "mine\n", 0o644)
	b, log := withStore(t, volume, "cat *"), filepath.Join(t.TempDir(), "log")
	b.Flags = []string{"--log", log}
	if got := b.Run(); got != (fixture.Result{Stdout: "mine\n"}) || !strings.Contains(fixture.ReadFile(t, log), "already holds other files") {
		t.Errorf("got %v, and the log %s", got, fixture.ReadFile(t, log))
	}
}

func TestADamagedImageIsNamedAndLeftAlone(t *testing.T) {
	volume, junk := t.TempDir(), strings.Repeat("junk", 4096)
	image := filepath.Join(volume, protocol.DiskImage)
	fixture.WriteFile(t, image, junk, 0o600)
	if got := withStore(t, volume, "true").Run(); got.Status == 0 || !strings.Contains(got.Stderr, protocol.DiskImage) || fixture.ReadFile(t, image) != junk {
		t.Errorf("got %v", got)
	}
}

func TestAFullDiskUnderAnImageIsNamed(t *testing.T) {
	volume := fixture.Mount(t, t.TempDir(), "tmpfs", "size=8m")
	got := withStore(t, volume, "yes | head -c 16m >large").Run()
	fixture.ExpectRefusal(t, got, "full or failing disk of the host ("+store+")")
}
