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

// expectAnnouncedFiles has the host make files that the guest has just missed, and say so.
func expectAnnouncedFiles(t *testing.T, b *fixture.Bundle, hostDir, guestDir string, rounds int) {
	reader := converse(t, b.Command("exec", b.ID, "sh", "-c",
		`while read -r name; do text=missing; { read -r text <"$0/$name"; } 2>/dev/null; echo "$text"; done`, guestDir))
	defer reader.end()
	wrong := 0
	for round := range rounds {
		name := fmt.Sprint("announced", round)
		before := reader.ask(name)
		fixture.WriteFile(t, hostDir+"/"+name, "there\n", 0o644)
		if before != "missing" || reader.ask(name) != "there" {
			wrong++
		}
	}
	if wrong > 0 {
		t.Errorf("%d of %d files were not seen in %s", wrong, rounds, guestDir)
	}
}

func TestSharedFilesAreAsUnderRunc(t *testing.T) {
	for name, program := range map[string]string{"runc": "runc", "csbx": fixture.Runtime(t)} {
		t.Run(name, func(t *testing.T) {
			b, other := fixture.Idle(t), fixture.Idle(t)
			host := b.Volume("/w")
			fixture.Check(t, os.MkdirAll(host+"/tmp/home", 0o755))
			b.Bind(host+"/tmp/home", "/github/home")
			other.Bind(host, "/w")
			other.Flags = []string{"--log", other.Dir + "/log"}
			for _, each := range []*fixture.Bundle{b, other} {
				each.Program = program
				// A mapping must not wait for the kernel's own write-back, which is put off here for an hour.
				each.Env = []string{"CSBX_KERNEL_ARGS=" + os.Getenv("CSBX_KERNEL_ARGS") + " sysctl.vm.dirty_writeback_centisecs=360000"}
				each.Bind("/usr", "/usr", "ro")
				fixture.Check(t, errors.Join(os.Symlink("usr/lib", each.Rootfs+"/lib"), os.Symlink("usr/lib64", each.Rootfs+"/lib64")))
				each.Start()
			}

			t.Run("an announced file is there", func(t *testing.T) {
				expectAnnouncedFiles(t, b.In(t), host, "/w", 200)
				expectAnnouncedFiles(t, b.In(t), b.Rootfs+"/tmp", "/tmp", 200)
			})
			t.Run("two paths are one file", func(t *testing.T) {
				expect(t, b.In(t).Exec(`python3 -c '
import os, socket
a, b = "/w/tmp/home/", "/github/home/"
for i in range(100):
    a, b = b, a
    assert not os.path.exists(b + "f")
    with open(a + "f", "w") as f: f.write("x" * i)
    assert os.stat(b + "f").st_size == i
    os.remove(a + "f")
server = socket.socket(socket.AF_UNIX)
server.bind(a + "socket")
server.listen()
socket.socket(socket.AF_UNIX).connect(b + "socket")'`), fixture.Result{})
			})
			t.Run("a mapping that is kept reaches the host", func(t *testing.T) { expectStoresOnTheHost(t, b.In(t), host) })
			t.Run("watchers get moves", func(t *testing.T) {
				expectWatchEvents(t, b.In(t), host, "/w")
				expectWatchEvents(t, b.In(t), b.Rootfs+"/tmp", "/tmp")
			})
			t.Run("no row is lost", func(t *testing.T) {
				inOther := func(sql string) *exec.Cmd { return other.Command("exec", other.ID, "sqlite3", "/w/db", sql) }
				if expectAllRows(t, b.In(t), "/w/db", inOther) && !strings.Contains(fixture.ReadFile(t, other.Dir+"/log"), "in WAL mode") {
					t.Error("the log does not say why the database is locked")
				}
				expectAllRows(t, b.In(t), "/tmp/db", func(sql string) *exec.Cmd { return exec.Command("sqlite3", b.Rootfs+"/tmp/db", sql) })
			})
		})
	}
}

func expectStoresOnTheHost(t *testing.T, b *fixture.Bundle, host string) {
	mapper := converse(t, b.Command("exec", b.ID, "python3", "-uc", `
import mmap, sys
with open("/w/mapped", "w+b") as f: f.truncate(1); mapped = mmap.mmap(f.fileno(), 1)
for line in sys.stdin: mapped[0] = ord(line[0]); print()`))
	defer mapper.end()
	for _, digit := range []string{"1", "2"} {
		mapper.ask(digit)
		fixture.Eventually(t, "the host has the byte", func() bool { return fixture.ReadFile(t, host+"/mapped") == digit })
	}
}

func expectWatchEvents(t *testing.T, b *fixture.Bundle, hostDir, guestDir string) {
	fixture.Check(t, os.Mkdir(hostDir+"/watched", 0o755))
	watcher := b.Detach("exec", "--detach", b.ID, "sh", "-c",
		`exec inotifywait -m -e create,close_write,move,delete --format '%e %f' "$0/watched" 2>&1`, guestDir)
	watcher.AwaitOutput("Watches established.\n")
	const script = `cd "$0"; echo text >tmp; mv tmp saved; cp /bin/true program; touch ../in; mv ../in in; mv in ../out; rm saved`
	fixture.Check(t, exec.Command("sh", "-ec", script, hostDir+"/watched").Run())
	watcher.AwaitOutput("DELETE saved\n")
	_, got, _ := strings.Cut(fixture.ReadFile(t, watcher.StdoutPath), "established.\n")
	if want := "CREATE tmp\nCLOSE_WRITE,CLOSE tmp\nMOVED_FROM tmp\nMOVED_TO saved\nCREATE program\nCLOSE_WRITE,CLOSE program\n" +
		"MOVED_TO in\nMOVED_FROM in\nDELETE saved\n"; got != want {
		t.Errorf("in %s, got\n%swant\n%s", guestDir, got, want)
	}
}

// expectAllRows keeps a database open in WAL mode, while a second user comes and
// goes. It reports whether that user was refused.
func expectAllRows(t *testing.T, b *fixture.Bundle, path string, second func(sql string) *exec.Cmd) (refused bool) {
	const insert = "insert into rows values(1);"
	first, rows := converse(t, b.Command("exec", b.ID, "sqlite3", path)), 0
	first.ask("pragma journal_mode=wal; create table rows(n);")
	for range 3 {
		first.ask(insert + "select 1;")
		rows++
		if output, err := second(insert).CombinedOutput(); err == nil {
			rows++
		} else if refused = true; !strings.Contains(string(output), "database is locked") {
			t.Errorf("the second user got %q", output)
		}
	}
	first.ask(insert + "select 1;")
	first.end()
	if output, err := second("select count(*) from rows").CombinedOutput(); string(output) != fmt.Sprintln(rows+1) {
		t.Errorf("of %d rows, %s has %q (%v)", rows+1, path, output, err)
	}
	return refused
}

func TestAnAnnouncedFileIsThereUnderAProfile(t *testing.T) {
	b := fixture.Idle(t)
	b.Flags = []string{"--profile", "c-build"}
	b.Start()
	expectAnnouncedFiles(t, b, b.Rootfs+"/etc", "/etc", 20)
}
