package e2e

import (
	"os"
	"testing"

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

	files["/w/a/b/made"] = w + "/a/b/made"
	for inGuest, path := range files {
		fixture.WriteFile(t, path, "new", 0o644)
		watcher.AwaitOutput(inGuest + ": new;")
	}

	fixture.WriteFile(t, w+"/saved", "renamed", 0o644)
	fixture.Check(t, os.Rename(w+"/saved", w+"/a/b/known"))
	watcher.AwaitOutput("/w/a/b/known: renamed;")
	fixture.Check(t, os.Remove(w+"/a/b/made"))
	watcher.AwaitOutput("/w/a/b/made: gone;")
	expect(t, b.Exec("touch /ro/file"), fixture.Result{Stderr: "touch: /ro/file: Read-only file system\n", Status: 1})
}
