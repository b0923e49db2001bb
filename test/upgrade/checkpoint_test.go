package upgrade

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// holder has a working directory and files of each kind open in /w, and a file in
// its root. It goes on with them when /w/go appears.
const holder = `cd /w; seq 3 | tee list gone /own >/dev/null; mkdir dir; cp /bin/busybox dir/sleep; dir/sleep 86400 &
exec 3<list 4<gone 5</own 6>log; rm gone; for fd in 3 4 5; do read -r line <&$fd; done; echo before >&6
cat cached; ls later 2>/dev/null; echo ready; until [ -e go ]; do sleep 0.2; done
for fd in 3 4 5; do read -r line <&$fd; printf $line; done; echo; echo after >&6; exit 7`

// A clone has the release's kernel, agent and relay, and today's monitor and file server.
func TestTheReleasesCheckpoints(t *testing.T) {
	for name, profile := range map[string]string{"with no profile": "", "under a profile": "c-build"} {
		t.Run(name, func(t *testing.T) {
			csbx := installRelease(t)
			b := fixture.Shell(t, holder)
			b.Program = csbx.runtime()
			b.WithMemory(96)
			if profile != "" {
				b.Spec.Annotations = map[string]string{"io.csbx.profile": profile}
			}
			volume := b.Volume("/w")
			fixture.WriteFile(t, volume+"/cached", "old\n", 0o644)
			b.Start().AwaitOutput("ready")
			released := b.Checkpoint("--leave-running")

			csbx.upgrade(t)

			// The release's monitor serves this one, and the terms come from the release's state.
			ofTheReleasesSandbox := b.Checkpoint()
			for _, image := range []string{released, ofTheReleasesSandbox} {
				expectStrictTerms(t, b, image)
			}
			b.Restore(ofTheReleasesSandbox)
			fixture.Expect(t, "an exec", b.Exec("cat /own"), fixture.Result{Stdout: fixture.Seq(3)})
			b.Must("delete", "--force", b.ID)

			fixture.WriteFile(t, volume+"/cached", "new\n", 0o644)
			fixture.WriteFile(t, volume+"/later", "later\n", 0o644)
			b.Restore(released)
			useFiles(t, b, volume)
			if profile != "" {
				fixture.Expect(t, "a run", b.Call("exec", b.ID, "/.csbx/run", "--memory", "32m", "cat", "/own"), fixture.Result{Stdout: fixture.Seq(3)})
			}

			clone := b.Restore(b.Checkpoint())
			fixture.WriteFile(t, volume+"/go", "", 0o644)
			fixture.Expect(t, "the end of a clone's clone", clone.Wait(), fixture.Result{Stdout: "222\n", Status: 7})
			fixture.Expect(t, "the log", fixture.ReadFile(t, volume+"/log"), "before\nafter\n")
		})
	}
}

// expectStrictTerms tries bundles that differ in settings which the release stored under sentences.
func expectStrictTerms(t *testing.T, b *fixture.Bundle, image string) {
	for reason, change := range map[string]func(*fixture.Bundle){
		"the list of mounts": func(twin *fixture.Bundle) { twin.Volume("/more") },
		`the mount on "/w"`: func(twin *fixture.Bundle) {
			bind := &twin.Spec.Mounts[len(twin.Spec.Mounts)-1]
			bind.Options = append(bind.Options, "ro")
		},
	} {
		twin := b.Twin()
		change(twin)
		twin.Save()
		_, result := twin.TryDetach("restore", "--detach", "--image-path", image, twin.ID)
		fixture.ExpectRefusal(t, result, reason)
	}
}

// useFiles has each side see what the other does in the volume.
func useFiles(t *testing.T, b *fixture.Bundle, volume string) {
	fixture.Expect(t, "what changed while it was saved", b.Exec("cat /w/cached /w/later"), fixture.Result{Stdout: "new\nlater\n"})
	fixture.WriteFile(t, volume+"/cached", "newer\n", 0o644)
	fixture.Check(t, os.Rename(volume+"/later", volume+"/moved"))
	fixture.Expect(t, "what changed since", b.Exec("cd /w; cat cached moved; test ! -e later"), fixture.Result{Stdout: "newer\nlater\n"})
	fixture.Expect(t, "an exec that writes", b.Exec("set -e; cd /w/dir; seq 50000 >new; mv new long; ln -s long link; ./sleep 0; rm ../moved; ls"),
		fixture.Result{Stdout: "link\nlong\nsleep\n"})
	if fixture.ReadFile(t, volume+"/dir/link") != fixture.Seq(50000) {
		t.Error("the exec's file is not whole on the host")
	}
}

// The release's own process still waits for the command, and must be able to delete it.
func TestTheReleasesDo(t *testing.T) {
	csbx := installRelease(t)
	b := fixture.Idle(t)
	b.Program = csbx.runtime()
	do := b.Command("do", "--name", b.ID, "--", "sh", "-c", "echo ready; until [ -e /tmp/go ]; do sleep 0.2; done; exit 7")
	output, err := do.StdoutPipe()
	fixture.Check(t, errors.Join(err, do.Start()))
	_, err = output.Read(make([]byte, 1))
	fixture.Check(t, err)
	csbx.upgrade(t)
	fixture.ExpectRefusal(t, b.Call("checkpoint", "--image-path", t.TempDir(), b.ID), "it was started by the `do` of an older csbx")
	b.Must("update", "--pids-limit", "50", b.ID)
	b.Exec("touch /tmp/go")
	fixture.Expect(t, "its end", fmt.Sprint(do.Wait()), "exit status 7")
	fixture.Expect(t, "what is left", b.Must("list", "--quiet"), "")
}
