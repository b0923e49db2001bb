package e2e

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestAWatcherWakesForTheHostsEdits(t *testing.T) {
	b := fixture.New(t, fixture.Busybox, "/watcher", "/w/a/b", "/w/file", "/ro", "/single")
	b.Bind(fixture.Watcher(t), "/watcher", "ro")
	w, ro, single := b.Volume("/w"), b.Volume("/ro", "ro"), t.TempDir()+"/single"
	files := map[string]string{"/w/a/b/known": w + "/a/b/known", "/w/file": w + "/file", "/ro/file": ro + "/file", "/single": single}
	for _, path := range files {
		fixture.WriteFile(t, path, "old", 0o644)
	}
	b.Bind(single, "/single")
	watcher := b.Start()
	watcher.AwaitOutput("ready")
	// So that the guest has them cached.
	b.Output("cat /w/a/b/known /w/file /ro/file /single")

	onHost, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	fixture.Check(t, err)
	defer unix.Close(onHost)
	files["/w/a/b/made"] = w + "/a/b/made"
	for inGuest, path := range files {
		fixture.WriteFile(t, path, "new", 0o644)
		var before, after unix.Stat_t
		fixture.Check(t, unix.Stat(path, &before))
		_, err := unix.InotifyAddWatch(onHost, path, unix.IN_MODIFY|unix.IN_ATTRIB|unix.IN_CLOSE_WRITE|unix.IN_DELETE_SELF)
		fixture.Check(t, err)
		watcher.AwaitOutput(inGuest + ": new;")
		if fixture.Check(t, unix.Stat(path, &after)); after.Mtim != before.Mtim || after.Ctim != before.Ctim {
			t.Errorf("the times of %s went from %v to %v", path, before, after)
		}
	}
	if n, _ := unix.Read(onHost, make([]byte, 4096)); n > 0 {
		t.Error("an edit was echoed to the host")
	}

	fixture.WriteFile(t, w+"/saved", "renamed", 0o644)
	fixture.Check(t, os.Rename(w+"/saved", w+"/a/b/known"))
	watcher.AwaitOutput("/w/a/b/known: renamed;")
	fixture.Check(t, os.Remove(w+"/a/b/made"))
	watcher.AwaitOutput("/w/a/b/made: gone;")
	expect(t, b.Exec("touch /ro/file"), fixture.Result{Stderr: "touch: /ro/file: Read-only file system\n", Status: 1})
}
