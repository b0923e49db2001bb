package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// conversation is a program that answers each line of its input with one.
type conversation struct {
	t       *testing.T
	input   io.Writer
	answers *bufio.Reader
	// end closes the input, and waits for the program.
	end func()
}

func converse(t *testing.T, cmd *exec.Cmd) conversation {
	input, inErr := cmd.StdinPipe()
	output, outErr := cmd.StdoutPipe()
	cmd.Stderr = cmd.Stdout
	fixture.Check(t, errors.Join(inErr, outErr, cmd.Start()))
	return conversation{t, input, bufio.NewReader(output), func() { fixture.Check(t, errors.Join(input.Close(), cmd.Wait())) }}
}

func (c conversation) ask(line string) string {
	c.t.Helper()
	_, err := fmt.Fprintln(c.input, line)
	fixture.Check(c.t, err)
	answer, err := c.answers.ReadString('\n')
	fixture.Check(c.t, err)
	return strings.TrimSuffix(answer, "\n")
}

func TestAnAnnouncedFileIsThereUnderAProfile(t *testing.T) {
	b := fixture.Idle(t)
	b.Flags = []string{"--profile", "c-build"}
	b.Start()
	reader := converse(t, b.Command("exec", b.ID, "sh", "-c",
		`while read -r name; do text=missing; { read -r text <"$name"; } 2>/dev/null; echo "$text"; done`))
	defer reader.end()
	// The host makes a file that the guest has just missed, and says so.
	for round := range 20 {
		name := fmt.Sprint("/etc/announced", round)
		before := reader.ask(name)
		fixture.WriteFile(t, b.Rootfs+name, "there\n", 0o644)
		if after := reader.ask(name); before != "missing" || after != "there" {
			t.Errorf("%s was %s, and then %s", name, before, after)
		}
	}
}

func TestAMappingThatIsKeptReachesTheHost(t *testing.T) {
	b := fixture.Idle(t)
	withHostsPrograms(t, b)
	host := b.Volume("/w")
	// A mapping must not wait for the kernel's own write-back, which is put off here for an hour.
	b.Env = []string{"CSBX_KERNEL_ARGS=" + os.Getenv("CSBX_KERNEL_ARGS") + " sysctl.vm.dirty_writeback_centisecs=360000"}
	b.Start()
	mapper := converse(t, b.Command("exec", b.ID, "/usr/bin/python3", "-ISuc", `
import mmap, sys
with open("/w/mapped", "w+b") as f: f.truncate(1); mapped = mmap.mmap(f.fileno(), 1)
for line in sys.stdin: mapped[0] = ord(line[0]); print()`))
	defer mapper.end()
	for _, digit := range []string{"1", "2"} {
		mapper.ask(digit)
		fixture.Eventually(t, "the host has the byte", func() bool { return fixture.ReadFile(t, host+"/mapped") == digit })
	}
}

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
