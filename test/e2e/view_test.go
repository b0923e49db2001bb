package e2e

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestLookingIntoAContainer(t *testing.T) {
	b := fixture.Shell(t, `cat /mem/early; echo ready; exec sleep 86400`)
	b.Spec.Mounts = append(b.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/mem"})
	volume, _ := b.Volume("/vol"), b.Volume("/ro", "ro")
	host, at := t.TempDir(), b.ID+":"
	fixture.ShellIn(t, host, `mkdir -p tree/sub; seq 200000 >tree/sub/big; echo one >tree/f; ln -s /etc/hosts tree/l
		chown 7:8 tree/f; chmod 4751 tree/f; chmod 770 tree/sub; touch -d @1000000000 tree/f tree/sub`)
	first := b.Create()
	b.Must("cp", host+"/tree/f", at+"/mem/early")
	b.Must("start", b.ID)
	first.AwaitOutput("one\nready")

	t.Run("a tree goes in and comes back", func(t *testing.T) {
		b := b.In(t)
		b.Must("cp", host+"/tree", at+"/mem")
		b.Must("cp", host+"/tree/.", at+"/vol")
		const facts = "stat -c '%a %u:%g %Y' f sub; readlink l"
		expect(t, b.Exec("cd /mem/tree; "+facts), fixture.Result{Stdout: "4751 0:0 1000000000\n770 0:0 1000000000\n/etc/hosts\n"})
		b.Env = []string{"SUDO_UID=5", "SUDO_GID=6"}
		expect(t, b.Call("cp", at+"mem/tree", host+"/back"), fixture.Result{})
		got := fixture.ShellIn(t, host, "diff -r --no-dereference tree back; diff -r --no-dereference tree "+volume+"; cd back; "+facts)
		if got != "751 5:6 1000000000\n770 5:6 1000000000\n/etc/hosts\n" {
			t.Errorf("the copy has %s", got)
		}
	})
	t.Run("a workload's traps lead nowhere", func(t *testing.T) {
		b := b.In(t)
		b.Output(`set -e; mkdir /mem/t; cd /mem/t; mkfifo fifo; mknod zero c 1 5; truncate -s $((1<<60)) ../huge
			ln -s ../../../../bin/relay up; ln -s /proc/1/root magic; ln -s /../../mem/landed in`)
		for source, words := range map[string]string{
			"/mem/t/fifo": "a FIFO", "/dev/zero": "a device", "/proc/1/environ": "by the kernel", "/sys": "by the kernel",
			"/mem/t/up": "no such file", "/mem/t/magic/bin/sh": "too many levels", "/mem/huge": "--max-size",
		} {
			fixture.ExpectFailure(t, b.Call("cp", "-L", at+source, host+"/trap"), 1, words)
		}
		if _, err := os.Lstat(host + "/trap"); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("a refused copy left something: %v", err)
		}
		fixture.ExpectFailure(t, b.Call("cp", "--max-size", "1MiB", at+"/vol/sub", host+"/capped"), 1, "over the limit")
		if got := b.Call("cp", at+"/dev", host); got.Status != 0 || !strings.Contains(got.Stderr, "not copied") || fixture.ShellIn(t, host, "ls dev/pts") != "" {
			t.Errorf("copying /dev: %v", got)
		}
		b.Must("cp", host+"/tree/f", at+"/mem/t/in")
		expect(t, b.Exec("cat /mem/landed"), fixture.Result{Stdout: "one\n"})
		fixture.ExpectFailure(t, b.Call("cp", host+"/tree/sub/big", at+"/ro"), 1, "read-only file system")
		fixture.ExpectFailure(t, b.Call("cp", host+"/tree/f", at+"/dev/null"), 1, "a device")
		fixture.ExpectFailure(t, b.Call("cp", host+"/none", at+"/mem"), 1, "no such file")
	})
	t.Run("diff has nothing to go by", func(t *testing.T) { fixture.ExpectFailure(t, b.In(t).Call("diff", b.ID), 1, "docker diff") })
	t.Run("paused, and with no programs", func(t *testing.T) {
		b := b.In(t)
		b.Detach("exec", "--detach", "--user", "1234", b.ID, "sh", "-c", "sleep 86401 & echo ready; wait", "\x1b[2J").AwaitOutput("ready")
		b.Must("pause", b.ID)
		fixture.Check(t, os.RemoveAll(b.Rootfs+"/bin"))
		table := b.Must("ps", "--guest", b.ID)
		if !regexp.MustCompile(`^UID +PID +PPID .* CMD\n0 +1 +0 .* sleep 86400\n1234 .* wait \\x1b\[2J\n1234 .*\n$`).MatchString(table) {
			t.Errorf("the table is\n%s", table)
		}
		list := fixture.Decode[[]container.GuestProcess](t, b.Must("ps", "--guest", "--format", "json", b.ID))
		if len(list) != 3 || fmt.Sprint(list[0].Args) != "[sleep 86400]" || list[0].ResidentBytes == 0 || list[2].Parent != list[1].PID {
			t.Errorf("the list is %+v", list)
		}
		b.Must("cp", host+"/tree/f", at+"/frozen")
		b.Must("cp", at+"/frozen", host)
		fixture.Expect(t, "the file that came back", fixture.ReadFile(t, host+"/frozen"), "one\n")
	})
	b.Must("kill", b.ID, "KILL")
	fixture.ExpectFailure(t, b.Call("cp", at+"/frozen", host), 1, "it is stopped")
}

func TestLookingIntoAnOverlay(t *testing.T) {
	b := fixture.Idle(t)
	b.Flags = []string{"--profile", "c-build"}
	b.Volume("/p/same/vol")
	b.Volume("/p/new/vol")
	b.Volume("/p/locked/vol")
	fixture.ShellIn(t, b.Rootfs, "mkdir -p p/gone p/moved p/remade/sub p/same p/locked; cd p; touch edited removed gone/f moved/f remade/f remade/sub/f same/f")
	b.Start()
	expect(t, b.Call("diff", b.ID), fixture.Result{})

	b.Output(`set -e; cd /p; echo new >edited; rm -r removed gone remade; mkdir -p remade/sub; mv moved there; ln -s / link
		chmod 700 locked; touch same/vol/g brief "$(printf 'a\nD b')"; rm brief`)
	b.Must("cp", b.Dir+"/config.json", b.ID+":/p/copied")
	expect(t, b.Call("diff", b.ID), fixture.Result{Stdout: `C /p
A /p/a\nD b
A /p/copied
C /p/edited
D /p/gone
A /p/link
C /p/locked
D /p/moved
C /p/remade
D /p/remade/f
C /p/remade/sub
D /p/remade/sub/f
D /p/removed
A /p/there
A /p/there/f
`})
	b.Must("cp", b.ID+":/p", b.Dir)
	if got := fixture.ShellIn(t, b.Dir, "cat p/edited rootfs/p/edited; echo p/*/f; test ! -e rootfs/p/copied; cmp p/copied config.json"); !strings.HasPrefix(got, "new\np/same/f p/there/f") {
		t.Errorf("the copy has %s", got)
	}
	fixture.ExpectFailure(t, b.Call("cp", b.Dir+"/config.json", b.ID+":/.csbx/run"), 1, "read-only file system")
}
