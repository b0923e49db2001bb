package e2e

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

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
