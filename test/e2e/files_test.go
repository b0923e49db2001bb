package e2e

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

func expectOwner(t *testing.T, path string, uid, gid uint32) {
	t.Helper()
	var stat unix.Stat_t
	fixture.Check(t, unix.Lstat(path, &stat))
	if stat.Uid != uid || stat.Gid != gid {
		t.Errorf("%s belongs to %d:%d, want %d:%d", path, stat.Uid, stat.Gid, uid, gid)
	}
}

func expectContent(t *testing.T, path, want string) {
	t.Helper()
	fixture.Expect(t, path, fixture.ReadFile(t, path), want)
}

func TestMounts(t *testing.T) {
	b := fixture.Idle(t)
	b.Grant("CAP_SYS_ADMIN")
	b.Spec.Root.Readonly = true
	outer, readOnly, nested := b.Volume("/w"), b.Volume("/w/ro", "ro"), t.TempDir()
	fixture.Check(t, os.Mkdir(readOnly+"/rw", 0o755))
	b.Bind(nested, "/w/ro/rw")
	fixture.Mount(t, outer+"/tmpfs", "tmpfs", "")
	files := t.TempDir()
	fixture.WriteFile(t, files+"/single", "one\n", 0o644)
	fixture.WriteFile(t, files+"/fixed", "fixed\n", 0o644)
	b.Bind(files+"/single", "/etc/single")
	b.Bind(files+"/fixed", "/etc/fixed", "rro")
	b.Bind(os.DevNull, "/etc/nothing")
	socket, err := net.Listen("unix", files+"/s")
	fixture.Check(t, err)
	defer socket.Close()
	b.Bind(files+"/s", "/run/host.sock")
	b.Flags = []string{"--log", b.Dir + "/log"}
	b.Start()

	t.Run("the host sees the guest's writes", func(t *testing.T) {
		b := b.In(t)
		b.Output(`echo a >/w/a; echo b >/w/ro/rw/b; echo c >/w/tmpfs/c; echo two >>/etc/single; echo gone >/etc/nothing`)
		expectContent(t, outer+"/a", "a\n")
		expectContent(t, nested+"/b", "b\n")
		expectContent(t, outer+"/tmpfs/c", "c\n")
		expectContent(t, files+"/single", "one\ntwo\n")
	})
	t.Run("a mount below a bind is a file system of its own, and stays", func(t *testing.T) {
		got := b.In(t).Exec(`find /w -xdev -name c; rmdir /w/tmpfs; mv /w/tmpfs /w/moved`)
		if got.Stdout != "" || strings.Count(got.Stderr, "Device or resource busy") != 2 {
			t.Error(got)
		}
	})
	t.Run("the guest sees the host's changes to what it has cached", func(t *testing.T) {
		b := b.In(t)
		const look = `cat /w/a /w/new /etc/single /etc/new 2>/dev/null; ls /w/ro/rw`
		b.Output(look)
		fixture.WriteFile(t, outer+"/a", "A\n", 0o644)
		fixture.WriteFile(t, outer+"/new", "new\n", 0o644)
		fixture.WriteFile(t, files+"/single", "three\n", 0o644)
		fixture.WriteFile(t, b.Rootfs+"/etc/new", "root\n", 0o644)
		fixture.Check(t, os.Rename(nested+"/b", nested+"/renamed"))
		expect(t, b.Exec(look), fixture.Result{Stdout: "A\nnew\nthree\nroot\nrenamed\n"})
	})
	t.Run("read-only holds against a guest that remounts", func(t *testing.T) {
		b := b.In(t)
		result := b.Exec(`for m in / /w/ro /etc/fixed; do mount -o remount,rw $m; mount -o remount,bind,rw $m; done 2>/dev/null
			echo x >/x; echo x >/w/ro/x; echo x >/etc/fixed`)
		if strings.Count(result.Stderr, "Read-only file system") != 3 {
			t.Error(result)
		}
		expectContent(t, files+"/fixed", "fixed\n")
		for _, path := range []string{b.Rootfs + "/x", readOnly + "/x"} {
			if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%s was made: %v", path, err)
			}
		}
	})
	t.Run("a host socket is there, and the log says why it is dead", func(t *testing.T) {
		b := b.In(t)
		b.Output(`test -S /run/host.sock`)
		if log := fixture.ReadFile(t, b.Dir+"/log"); !strings.Contains(log, "refuses connections") {
			t.Errorf("the log is %q", log)
		}
	})
}

func TestAKernelFileSystemBelowABindIsHidden(t *testing.T) {
	b := fixture.Shell(t, "find /w/pts /pts")
	b.Flags = []string{"--log", b.Dir + "/log"}
	fixture.Mount(t, b.Volume("/w")+"/pts", "devpts", "")
	fixture.Mount(t, b.Rootfs+"/pts", "devpts", "")
	expect(t, b.Run(), fixture.Result{Stdout: "/w/pts\n/pts\n"})
	if log := fixture.ReadFile(t, b.Dir+"/log"); strings.Count(log, "the host's devpts cannot be shared") != 2 {
		t.Errorf("the log is %q", log)
	}
}

func TestAFrozenSourceStallsOnlyItsOwnMount(t *testing.T) {
	image, frozen := t.TempDir()+"/image", t.TempDir()
	fixture.OnHost(t, "mkfs.ext4", "-q", image, "8M")
	fixture.OnHost(t, "mount", "-o", "loop", image, frozen)
	t.Cleanup(func() { fixture.OnHost(t, "umount", "--lazy", frozen) })
	b := fixture.Idle(t)
	b.Bind(frozen, "/frozen")
	host := b.Volume("/w")
	b.Start()

	fixture.OnHost(t, "fsfreeze", "--freeze", frozen)
	t.Cleanup(func() { _ = exec.Command("fsfreeze", "--unfreeze", frozen).Run() })
	writer := b.Detach("exec", "--detach", b.ID, "sh", "-c", "echo begun; echo late >/frozen/f")
	writer.AwaitOutput("begun")
	fixture.WriteFile(t, host+"/in", "answers\n", 0o644)
	expect(t, b.Exec("cp /w/in /w/out; cat /w/out"), fixture.Result{Stdout: "answers\n"})
	if unix.Kill(writer.PID, 0) != nil {
		t.Errorf("the write to the frozen mount ended: %v", writer.Wait())
	}

	fixture.OnHost(t, "fsfreeze", "--unfreeze", frozen)
	expect(t, writer.Wait(), fixture.Result{Stdout: "begun\n"})
	expectContent(t, frozen+"/f", "late\n")
}
