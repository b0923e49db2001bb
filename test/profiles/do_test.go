package profiles

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// project returns a bundle whose folder is for `do` to run in, with the small profile in small.toml.
func project(t *testing.T) *fixture.Bundle {
	b := fixture.Idle(t)
	b.Env = append(b.Env, "SUDO_UID=")
	fixture.WriteFile(t, b.Dir+"/small.toml", "extends = 'c-build'\n"+small, 0o644)
	return b
}

func doArgs(b *fixture.Bundle, args ...string) []string {
	return append([]string{"do", "--name", b.ID, "--profile", "small.toml"}, args...)
}

func TestDoKeepsWhatChanged(t *testing.T) {
	b, out := project(t), t.TempDir()+"/out"
	b.Env = append(b.Env, "SUDO_UID=1234", "SUDO_GID=1234")
	for _, name := range []string{"same", "changed", "removed", "before/deep/moved", ".git/config", "volume /in"} {
		fixture.WriteFile(t, filepath.Join(b.Dir, name), "old\n", 0o644)
	}
	fixture.WriteFile(t, out+"/.git/config", "old\n", 0o644)
	fixture.OnHost(t, "chown", "-R", "1234", out)
	got := b.Call(doArgs(b, "--user", "root:7", "--keep", out, "-e", "A= x ", "-v", "volume :mounted", "--", "sh", "-ec", `
		echo "[$A] $(id -u):$(id -g)"; cat mounted/in; echo new >mounted/out
		echo new >>changed; rm removed; mv before after; mkdir empty; seq 100000 >long; chmod 4777 long
		echo new >.git/config; mkdir .git/hooks; echo new >.git/hooks/pre-commit
		ln -s long near; ln -s /etc/passwd far; mkfifo pipe; echo >/tmp/elsewhere; exit 3`)...)
	if got.Status != 3 || got.Stdout != "[ x ] 0:7\nold\n" || !strings.HasSuffix(got.Stderr, `not kept: "far", "pipe"`+"\n") {
		t.Errorf("got %v", got)
	}
	if !strings.Contains(got.Stderr, `left alone, so these are not kept: ".git"`+"\n") {
		t.Errorf("nothing is said of .git: %v", got)
	}
	wantOutput(t, fixture.Result{Stdout: fixture.ShellIn(t, out, "ls .git; cat .git/config; rm -r .git")}, "config old")
	kept := fixture.ShellIn(t, out, `find . -mindepth 1 -printf '%P:%y%m:%U\n' | LC_ALL=C sort; cat changed after/deep/moved`)
	wantOutput(t, fixture.Result{Stdout: kept}, "after/deep/moved:f644:1234 after/deep:d755:1234 after:d755:1234 "+
		"changed:f644:1234 empty:d755:1234 long:f755:1234 near:l777:1234 old new old")
	if fixture.ReadFile(t, out+"/near") != fixture.Seq(100000) || fixture.ReadFile(t, b.Dir+"/changed") != "old\n" {
		t.Error("the long file did not arrive whole, or the project has changed")
	}

	got = b.Call(doArgs(b, "--user", "0", "--keep", out, "--", "truncate", "-s", "1T", "sparse")...)
	if _, err := os.Stat(out + "/sparse"); err == nil || got.Status != 1 || !strings.Contains(got.Stderr, `"sparse": the files are over the limit`) {
		t.Errorf("past the limit: %v", got)
	}
}

func TestDoGivesAShellsStatuses(t *testing.T) {
	b := project(t)
	for command, want := range map[string]int{"./nope": 127, "./small.toml": 126} {
		if got := b.Call(doArgs(b, "--", command)...); got.Status != want || !strings.Contains(got.Stderr, command) || reportOf(t, b).ExitStatus != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
	for words, want := range map[string]string{
		"--profile c-run do --profile c-debug true":          "give one",
		"do --profile c-biuld true":                          "c-build",
		"do --user 1:2:3 true":                               "1:2:3",
		"do --detach --keep out true":                        "use a volume",
		"do --keep= true":                                    "--keep is empty",
		"do --name ../x true":                                "invalid container ID",
		"do --profile small.toml --keep small.toml echo ran": "not a directory",
		"do --profile small.toml --keep out -v .:/work true": "/work is a volume",
	} {
		fixture.ExpectFailure(t, b.Call(strings.Fields(words)...), 1, want)
	}
	fixture.Expect(t, "what is left", b.Must("list", "--quiet"), "")
}

// startIdleDo runs a script, in a process group of its own, whose "$@" is a `do` that prints a line and waits.
func startIdleDo(t *testing.T, b *fixture.Bundle, script string) (*exec.Cmd, *bufio.Reader) {
	cmd := b.Command(doArgs(b, "--keep", "out", "--", "sh", "-c", "echo >made; echo ready; exec sleep 86400")...)
	// These tests may themselves be running in the background.
	cmd.Path, cmd.Args = "/usr/bin/env", append([]string{"env", "--default-signal", "sh", "-c", script, "sh"}, cmd.Args...)
	output, input, err := os.Pipe()
	fixture.Check(t, err)
	defer input.Close()
	t.Cleanup(func() { output.Close() })
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = input, input, &syscall.SysProcAttr{Setpgid: true}
	fixture.Check(t, cmd.Start())
	return cmd, bufio.NewReader(output)
}

func awaitReady(t *testing.T, output *bufio.Reader) {
	t.Helper()
	if line, err := output.ReadString('\n'); line != "ready\n" {
		t.Fatalf("got %q: %v", line, err)
	}
}

func TestDoEndsWithItsCaller(t *testing.T) {
	exists := func(path string) bool { _, err := os.Stat(path); return err == nil }
	for name, c := range map[string]struct {
		script       string
		group, early bool
	}{
		"its group is killed":      {script: `exec "$@"`, group: true},
		"it is killed as it boots": {script: `exec "$@"`, early: true},
		"its parent is killed":     {script: `"$@"; exit`},
	} {
		t.Run(name, func(t *testing.T) {
			b := project(t)
			state := filepath.Join(b.StateRoot, b.ID)
			cmd, output := startIdleDo(t, b, c.script)
			if c.early {
				fixture.Eventually(t, "it has claimed its id", func() bool { return exists(state) })
			} else {
				awaitReady(t, output)
			}
			victim := cmd.Process.Pid
			if c.group {
				victim = -victim
			}
			fixture.Check(t, syscall.Kill(victim, syscall.SIGKILL))
			_ = cmd.Wait() // It was killed.
			fixture.Eventually(t, "the container is deleted", func() bool { return !exists(state) })
			// Python waits for this, which takes the end of the sandbox's monitor.
			_, err := io.ReadAll(output)
			fixture.Check(t, err)
		})
	}

	t.Run("but not in the background", func(t *testing.T) {
		b := project(t)
		cmd, output := startIdleDo(t, b, `"$@" & wait`)
		awaitReady(t, output)
		fixture.Check(t, cmd.Process.Kill())
		_ = cmd.Wait() // It was killed.
		wantOutput(t, b.Exec("echo alive"), "alive")
		b.Must("kill", b.ID, "TERM")
		_, err := io.ReadAll(output)
		fixture.Check(t, err)
		if !exists(b.Dir + "/out/made") {
			t.Error("nothing was kept")
		}
	})
}

func TestDoTakesARunsLimits(t *testing.T) {
	b := project(t)
	forge := `seq 10000 >forged; cp forged volume/r.json; cp forged r.json; `
	for _, c := range []struct{ flags, script, cause string }{
		{"--wall-clock 500ms", "sleep 1000", "wall-clock-limit"},
		{"--memory 8MiB --keep out", forge + "exec tail /dev/zero", "oom"},
		{"--output 1KiB -v out:volume", forge + "exec yes", "output-limit"},
	} {
		fixture.WriteFile(t, b.Dir+"/out/r.json", "stale", 0o644)
		got := b.Call(doArgs(b, append(strings.Fields(c.flags), "--report", "out/r.json", "sh", "-c", "exec 2>/dev/null; "+c.script)...)...)
		r := fixture.Decode[report](t, fixture.ReadFile(t, b.Dir+"/out/r.json"))
		if got.Status != 137 || got.Stderr != "csbx: "+r.Verdict+"\n" || len(got.Stdout) > 1024 || r.Cause != c.cause || r.ExitStatus != 137 {
			t.Errorf("%s: got %v\n%+v", c.flags, got, r)
		}
	}
	for flags, want := range map[string]string{"--memory 1GiB": "wider", "--cpu-time soon": "--cpu-time", "--report none/r.json": "--report"} {
		fixture.ExpectFailure(t, b.Call(doArgs(b, append(strings.Fields(flags), "echo", "ran")...)...), 1, want)
	}
}

func TestDoSeesTheHostsEdits(t *testing.T) {
	b, folder := fixture.Idle(t), t.TempDir()
	fixture.ShellIn(t, folder, "mkdir sub; echo one | tee a.c b.c sub/c.c >run.sh")
	do := b.Command("do", "--name", b.ID, "--", "sleep", "86400")
	do.Dir = folder
	fixture.Check(t, do.Start())
	t.Cleanup(func() { b.Call("kill", b.ID, "KILL"); _ = do.Wait() })
	fixture.Eventually(t, "the sandbox runs", func() bool { return b.Exec("true").Status == 0 })

	const look = `cat a.c b.c sub/c.c new.c 2>/dev/null; ls; stat -c %a run.sh`
	wantOutput(t, b.Exec("echo mine >a.c; "+look), "mine one one a.c b.c run.sh sub 644")
	fixture.ShellIn(t, folder, "sed -i s/one/two/ a.c b.c; echo new >new.c; mv sub old; mkdir sub; echo three >sub/c.c; chmod 755 run.sh")
	wantOutput(t, b.Exec(look), "mine two three new a.c b.c new.c old run.sh sub 755")
	wantOutput(t, b.Exec("id -u", "--user", "nobody"), strings.TrimSpace(fixture.OnHost(t, "id", "-u", "nobody")))
	wantOutput(t, b.Exec(`[ $(stat -c %W a.c) -gt 0 -a $(stat -c %W b.c) -gt 0 ] && echo born`), "born")
}

func TestDoShowsOnlyThePublicToolchain(t *testing.T) {
	b, tools := project(t), t.TempDir()
	fixture.ShellIn(t, tools, "chmod 755 .; mkdir -m 700 closed; echo public | tee open secret >closed/open; chmod 644 open closed/open; chmod 640 secret")
	do := b.Command(doArgs(b, "sh", "-c", "cd /usr/local; for name in open secret closed/open; do cat $name || echo denied; done")...)
	// The mount is in a namespace of this one command's.
	do.Path, do.Args = "/usr/bin/unshare", append([]string{"unshare", "--mount", "sh", "-ec", `mount --bind "$0" /usr/local; exec "$@"`, tools}, do.Args...)
	output, err := do.Output()
	fixture.Check(t, err)
	wantOutput(t, fixture.Result{Stdout: string(output)}, "public denied denied")
}
