package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

func mountOwn(t *testing.T, dir, fstype string) string {
	t.Helper()
	fixture.Check(t, errors.Join(os.MkdirAll(dir, 0o755), unix.Mount(fstype, dir, fstype, 0, "")))
	t.Cleanup(func() { fixture.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// onBoth runs a test on runc, which defines the right result, and on csbx.
func onBoth(t *testing.T, test func(t *testing.T, idle func() *fixture.Bundle)) {
	for name, program := range map[string]string{"runc": "runc", "csbx": fixture.Runtime(t)} {
		t.Run(name, func(t *testing.T) {
			test(t, func() *fixture.Bundle {
				b := fixture.New(t, fixture.GCC, "sleep", "86400")
				b.Program = program
				return b
			})
		})
	}
}

func TestFilesAreAsOnALocalDisk(t *testing.T) {
	onBoth(t, func(t *testing.T, idle func() *fixture.Bundle) {
		b, other := idle(), idle()
		host := b.Volume("/w")
		fixture.WriteFile(t, mountOwn(t, host+"/a", "tmpfs")+"/f", "kept\n", 0o644)
		other.Bind(host, "/w")
		b.Start()
		other.Start()

		t.Run("a mount below a bind cannot be taken away", func(t *testing.T) {
			result := b.In(t).Exec(`mkdir /w/empty; rmdir /w/a; mv /w/a /w/b; mv -T /w/empty /w/a`)
			if strings.Count(result.Stderr, "Device or resource busy") != 3 {
				t.Error(result)
			}
			expectContent(t, host+"/a/f", "kept\n")
		})
		t.Run("it is a file system of its own", func(t *testing.T) {
			expect(t, b.In(t).Exec(`find /w -xdev -name f; mountpoint /w/a; cat /w/a/f`),
				fixture.Result{Stdout: "/w/a is a mountpoint\nkept\n"})
		})
		t.Run("appends are whole", func(t *testing.T) {
			const script = `: >/w/ready.$L; until [ -e /w/ready.a -a -e /w/ready.b ]; do sleep 0.1; done
				line=$(printf %099d 0 | tr 0 $L); for i in $(seq 1000); do echo $line >>/w/log; done`
			second := other.In(t).Detach("exec", "--detach", "--env", "L=b", other.ID, "sh", "-c", script)
			b.In(t).Output(script, "--env", "L=a")
			expect(t, second.Wait(), fixture.Result{})
			count := map[string]int{}
			for line := range strings.Lines(fixture.ReadFile(t, host+"/log")) {
				count[line]++
			}
			if a, b := count[strings.Repeat("a", 99)+"\n"], count[strings.Repeat("b", 99)+"\n"]; a != 1000 || b != 1000 || len(count) != 2 {
				t.Errorf("%d and %d lines are whole, and there are %d kinds of line", a, b, len(count))
			}
		})
		t.Run("the host replaces a file and a link", func(t *testing.T) {
			replace := func(round int) {
				target := fmt.Sprint("version", round)
				fixture.Check(t, errors.Join(
					os.WriteFile(host+"/new", []byte("text\n"), 0o644), os.Rename(host+"/new", host+"/file"),
					os.WriteFile(host+"/"+target, []byte("text\n"), 0o644),
					os.Symlink(target, host+"/new"), os.Rename(host+"/new", host+"/link")))
			}
			replace(0)
			reader := b.In(t).Detach("exec", "--detach", b.ID, "sh", "-ec",
				`for i in $(seq 300); do read a </w/file; read b </w/link; [ $a$b = texttext ]; done`)
			for round := 1; unix.Kill(reader.PID, 0) == nil; round++ {
				replace(round)
				time.Sleep(20 * time.Millisecond)
			}
			expect(t, reader.Wait(), fixture.Result{})
		})
		for _, dir := range []string{"/tmp", "/w"} {
			t.Run("ACLs and birth times in "+dir, func(t *testing.T) { expectACLsAndBirthTimes(t, b.In(t), dir) })
		}
	})
}

func expectACLsAndBirthTimes(t *testing.T, b *fixture.Bundle, dir string) {
	b.Output(`umask 77; echo secret >acl; setfacl -m u:1000:r acl; [ $(stat -c %W acl) -gt 0 ]`, "--cwd", dir)
	expect(t, b.Exec("cat acl", "--cwd", dir, "--user", "1000:1000"), fixture.Result{Stdout: "secret\n"})
	expect(t, b.Exec("cat acl", "--cwd", dir, "--user", "1001:0"), fixture.Result{Stderr: "cat: acl: Permission denied\n", Status: 1})
}

func TestAKernelFileSystemBelowABindIsHidden(t *testing.T) {
	b := fixture.Shell(t, "find /w/pts /pts")
	b.Flags = []string{"--log", b.Dir + "/log"}
	mountOwn(t, b.Volume("/w")+"/pts", "devpts")
	mountOwn(t, b.Rootfs+"/pts", "devpts")
	expect(t, b.Run(), fixture.Result{Stdout: "/w/pts\n/pts\n"})
	if log := fixture.ReadFile(t, b.Dir+"/log"); strings.Count(log, "the host's devpts cannot be shared") != 2 {
		t.Errorf("the log is %q", log)
	}
}

func TestAFrozenSourceStallsOnlyItsOwnMount(t *testing.T) {
	image, frozen := t.TempDir()+"/image", t.TempDir()
	onHost := func(args ...string) {
		t.Helper()
		if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %v: %s", args, err, out)
		}
	}
	onHost("mkfs.ext4", "-q", image, "8M")
	onHost("mount", "-o", "loop", image, frozen)
	t.Cleanup(func() { onHost("umount", "--lazy", frozen) })
	b := fixture.Idle(t)
	b.Bind(frozen, "/frozen")
	host := b.Volume("/w")
	b.Start()

	onHost("fsfreeze", "--freeze", frozen)
	t.Cleanup(func() { _ = exec.Command("fsfreeze", "--unfreeze", frozen).Run() })
	writer := b.Detach("exec", "--detach", b.ID, "sh", "-c", "echo begun; echo late >/frozen/f")
	writer.AwaitOutput("begun")
	fixture.WriteFile(t, host+"/in", "answers\n", 0o644)
	expect(t, b.Exec("cp /w/in /w/out; cat /w/out"), fixture.Result{Stdout: "answers\n"})
	if unix.Kill(writer.PID, 0) != nil {
		t.Errorf("the write to the frozen mount ended: %v", writer.Wait())
	}

	onHost("fsfreeze", "--unfreeze", frozen)
	expect(t, writer.Wait(), fixture.Result{Stdout: "begun\n"})
	expectContent(t, frozen+"/f", "late\n")
}
