package profiles

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// fill prints whether a file of so many MiB fits.
const fill = `fill() { dd if=/dev/zero of=$1 bs=1M count=$2 2>/dev/null && echo fits || { rm $1; echo full; }; }; `

func TestAnEnginesLayerIsWrittenWithinTheProfile(t *testing.T) {
	b := confine(t, fixture.Idle(t).AsLayer().WithMemory(3072), "c-build", small)
	// The workload could point this at a launcher of its own.
	fixture.Check(t, os.Symlink("/home", filepath.Join(b.Rootfs, ".csbx")))
	volume := b.Volume("/w")
	container := b.Start()

	wantOutput(t, b.Exec(fill+`fill /a 10; fill /b 10; rm /a; fill /b 10; fill /w/a 10; fill /w/b 10; rm /w/a; fill /w/b 10
		rm /w/b; echo >/x; echo >/w/x; chmod 4755 /x /w/x; echo al:x:1000:1000::/:/bin/sh >>/etc/passwd; mv /.csbx /moved || echo fixed`), "fits full fits fits full fits fixed")
	wantOutput(t, b.Exec("id -un", "--user", "al"), "al")
	fixture.ExpectFailure(t, b.Call("exec", "--user", "bo", b.ID, "true"), 255, "unable to find user bo")
	fixture.ExpectFailure(t, b.Call("diff", b.ID), 1, "docker diff")
	fixture.Expect(t, "on the host", strings.TrimSpace(fixture.ShellIn(t, b.Rootfs, `stat -c %a x "$1/x"; readlink .csbx`, volume)), "4755\n755\n/home")

	b.Must("kill", b.ID, "KILL")
	if got := container.Wait(); !strings.HasPrefix(got.Stderr, "csbx: the limit of 64MiB in the profile test.toml holds, not the 3GiB asked for") {
		t.Errorf("got %v", got)
	}
	if r := reportOf(t, b); len(r.Events) == 0 || r.Events[0].Kind != "disk-limit" || r.Events[0].Detail != "/" {
		t.Errorf("the full layer is not in %+v", r)
	}
	b.Must("delete", b.ID)

	t.Run("a second start", func(t *testing.T) {
		b := b.In(t)
		b.Spec.Process.Args = []string{"sh", "-c", fill + "fill /c 10; rm /b; fill /c 10"}
		wantOutput(t, b.Run(), "full fits")
	})
	t.Run("discarded", func(t *testing.T) {
		b := b.In(t)
		b.Spec.Annotations = map[string]string{"io.csbx.root": "discard"}
		b.Spec.Process.Args = []string{"sh", "-c", "rm /x && echo removed"}
		wantOutput(t, b.Run(), "removed")
		_, err := os.Stat(b.Rootfs + "/x")
		fixture.Check(t, err)
	})
	t.Run("read-only", func(t *testing.T) {
		b := b.In(t)
		b.Spec.Annotations, b.Spec.Root.Readonly = nil, true
		b.Spec.Process.Args = []string{"sh", "-c", "rm -f /x || /.csbx/run echo refused"}
		wantOutput(t, b.Run(), "refused")
	})
}

func TestACloneKeepsItsKindOfRoot(t *testing.T) {
	b := confine(t, fixture.Idle(t).AsLayer(), "c-build", small)
	b.Start()
	b.Output("echo saved >/x")
	saved := b.Checkpoint()

	plain := b.Twin()
	plain.Save()
	if d, got := plain.TryDetach("restore", "--detach", "--image-path", saved, plain.ID); d != nil || !strings.Contains(got.Stderr, "wrote to its engine's layer") {
		t.Errorf("onto a root that is no layer: %v", got)
	}
	b.Restore(saved)
	wantOutput(t, b.Exec("echo clone >>/x; /.csbx/run cat /x"), "saved clone")
	fixture.Expect(t, "on the host", fixture.ReadFile(t, b.Rootfs+"/x"), "saved\nclone\n")
}
