package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// small gives these tests one size of VM, and so one template.
func small(b *fixture.Bundle) *fixture.Bundle { return b.WithMemory(100) }

func expectNoRestore(t *testing.T, b *fixture.Bundle, image, reason string) {
	t.Helper()
	b.Save()
	clone, got := b.TryDetach("restore", "--detach", "--image-path", image, b.ID)
	if clone != nil {
		t.Errorf("it was restored, in spite of %q", reason)
		b.Must("delete", "--force", b.ID)
		return
	}
	expectRefusal(t, got, reason)
	expectNothingLeft(t, b)
}

func copyTree(t *testing.T, from string) string {
	to := filepath.Join(t.TempDir(), "copy")
	fixture.OnHost(t, "cp", "-a", from, to)
	return to
}

// holder keeps a variable, a child, and files of each kind half read, until /go appears.
const holder = `secret=$(head -c 9 /dev/urandom | base64); echo $secret >/data/secret
seq 4 | tee /data/list /data/gone /gone /own /dev/shm/list >/dev/null
exec 3</data/list 4</data/gone 5</gone 6</own 7</dev/shm/list 8>/data/log; rm /data/gone /gone
for fd in 3 4 5 6 7; do read -r line <&$fd; done; echo before >&8
(until [ -e /dev/shm/go ]; do sleep 0.2; done; exit 3) & cd /data; cat idle; ls later 2>/dev/null; echo ready
wait $!; echo child $?; [ $secret = $(cat secret) ] && echo remembered
for fd in 3 4 5 6 7; do read -r line <&$fd; printf $line; done; echo; echo after >&8; echo stderr >&2; exit 7`

func TestAContainerComesBackFromACheckpoint(t *testing.T) {
	b := small(fixture.Shell(t, holder))
	data := b.Volume("/data")
	fixture.WriteFile(t, data+"/idle", "old\n", 0o644)
	first := b.Start()
	first.AwaitOutput("ready\n")
	b.Output("stat /data/later /data/idle; true")
	image := b.Checkpoint()
	expect(t, first.Wait(), fixture.Result{Stdout: "old\nready\n", Status: 137})
	expectRefusal(t, b.Call("state", b.ID), "does not exist")
	expectNothingLeft(t, b)
	entries, err := os.ReadDir(image)
	fixture.Check(t, err)
	for path, want := range map[string]os.FileMode{image: 0o700, filepath.Join(image, fixture.CheckpointFile): 0o600} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != want || len(entries) != 1 {
			t.Errorf("%s is %v (%v), among %v", path, info, err, entries)
		}
	}
	finish := func(t *testing.T, b *fixture.Bundle, clone *fixture.Detached, data string) {
		b.Output("touch /dev/shm/go")
		expect(t, clone.Wait(), fixture.Result{Stdout: "child 3\nremembered\n22222\n", Stderr: "stderr\n", Status: 7})
		fixture.Expect(t, "the log", fixture.ReadFile(t, data+"/log"), "before\nafter\n")
	}
	// elsewhere is another root and another volume, as on another host.
	elsewhere := func(t *testing.T) (*fixture.Bundle, string) {
		twin, copied := b.In(t).Twin(), copyTree(t, data)
		twin.Rebind(copied, "/data")
		fixture.WriteFile(t, twin.Rootfs+"/own", fixture.Seq(4), 0o644)
		return twin, copied
	}

	t.Run("on copies of its files after a reboot and an upgrade", func(t *testing.T) {
		twin, copied := elsewhere(t)
		// Nothing is left of the data folder, and the guest's files are others.
		fixture.WriteFile(t, twin.Dir+"/initramfs.cpio", "of a later release", 0o644)
		twin.Configure(fmt.Sprintf("initramfs = '%s/initramfs.cpio'", twin.Dir))
		twin.Env = append(twin.Env, "CSBX_DATA_DIR="+t.TempDir())
		twin.Spec.Hostname = "twin"
		fixture.WriteFile(t, copied+"/idle", "new\n", 0o644)
		fixture.WriteFile(t, copied+"/later", "later\n", 0o644)
		clone, began := twin.Restore(image), time.Now().Unix()
		said := strings.Fields(twin.Output("date +%s; hostname; cat /data/idle /data/later; ls /proc/1/comm"))
		if then, _ := strconv.ParseInt(said[0], 10, 64); then < began || then > time.Now().Unix() {
			t.Errorf("the guest's clock read %d at %d", then, began)
		}
		fixture.Expect(t, "what the clone sees", strings.Join(said[1:], " "), "twin new later /proc/1/comm")
		// The files that it had cached are being watched again.
		fixture.WriteFile(t, copied+"/idle", "newer\n", 0o644)
		expect(t, twin.Exec("cat /data/idle"), fixture.Result{Stdout: "newer\n"})
		finish(t, twin, clone, copied)
	})
	t.Run("not if an open file has changed", func(t *testing.T) {
		twin, copied := elsewhere(t)
		info, err := os.Stat(copied + "/list")
		fixture.Check(t, err)
		fixture.WriteFile(t, copied+"/list", "5\n6\n7\n8\n", 0o644)
		fixture.Check(t, os.Chtimes(copied+"/list", info.ModTime(), info.ModTime()))
		expectNoRestore(t, twin, image, `"/data/list" has changed since the checkpoint, and the saved container has it open`)
		twin, copied = elsewhere(t)
		fixture.Check(t, os.Remove(copied+"/list"))
		expectNoRestore(t, twin, image, `"/data/list" is missing, and the saved container has it open`)
	})
	t.Run("not on a root without what it wrote", func(t *testing.T) {
		twin, _ := elsewhere(t)
		fixture.Check(t, os.Remove(twin.Rootfs+"/own"))
		expectNoRestore(t, twin, image, `such as to "/own"`)
	})
	t.Run("not on a VMM that cannot load it", func(t *testing.T) {
		twin, _ := elsewhere(t)
		dir, name, program := fixture.PublicDir(t, "vmm", 0o755), "QEMU", "qemu-system-x86_64"
		if twin.Env = append(twin.Env, "PATH="+dir+":"+os.Getenv("PATH")); fixture.OnFirecracker() {
			name, program, twin.Env = "Firecracker", "firecracker", append(twin.Env, "CSBX_FIRECRACKER_DIR="+dir)
			fixture.WriteFile(t, dir+"/jailer", "#!/bin/sh\nexit 1\n", 0o755)
		}
		fixture.WriteFile(t, dir+"/"+program, "#!/bin/sh\necho v99.0.0; exit 1\n", 0o755)
		twin.Save()
		_, got := twin.TryDetach("restore", "--detach", "--image-path", image, twin.ID)
		if !regexp.MustCompile("needs " + name + ` \d+\.\d+\.\d+ on Linux \d.* this host has ` + name + " 99.0.0").MatchString(got.Stderr) {
			t.Errorf("got %v", got)
		}
	})
	t.Run("not under settings that it cannot take on", func(t *testing.T) {
		for reason, change := range map[string]func(*fixture.Bundle){
			"process.capabilities": func(b *fixture.Bundle) { b.Spec.Process.Capabilities = nil },
			"linux.seccomp":        func(b *fixture.Bundle) { b.Spec.Linux.Seccomp = &specs.LinuxSeccomp{DefaultAction: specs.ActAllow} },
			"list of mounts":       func(b *fixture.Bundle) { b.Volume("/more") },
			"profile is none":      func(b *fixture.Bundle) { b.Flags = []string{"--profile", "c-run"} },
		} {
			twin, _ := elsewhere(t)
			change(twin)
			expectNoRestore(t, twin, image, reason)
		}
	})
	t.Run("not from a damaged file", func(t *testing.T) {
		twin, _ := elsewhere(t)
		damaged := copyTree(t, image)
		file, err := os.OpenFile(filepath.Join(damaged, fixture.CheckpointFile), os.O_RDWR, 0)
		fixture.Check(t, err)
		defer file.Close()
		_, err = file.WriteAt([]byte("a few other bytes"), 5<<20)
		fixture.Check(t, err)
		expectNoRestore(t, twin, damaged, "it is damaged")
		fixture.Check(t, file.Truncate(6<<20))
		expectNoRestore(t, twin, damaged, "it is cut short")
		expectNoRestore(t, twin, t.TempDir(), "there is no checkpoint in")
	})
	t.Run("in its own place, and then from a checkpoint of that", func(t *testing.T) {
		b := b.In(t)
		b.Restore(image)
		b.Must("checkpoint", "--image-path", image, b.ID)
		finish(t, b, b.Restore(image), data)
		unpacked := func() []string {
			found, _ := filepath.Glob(filepath.Join(fixture.DataDir(), "unpacked", "*", "memory"))
			return found
		}
		before := unpacked()
		if b.Must("delete", b.ID); len(before) != 1 || len(unpacked()) != 0 {
			t.Errorf("of the unpacked copies %v, these outlived the last clone: %v", before, unpacked())
		}
	})
}

func TestStdioGoesOnAcrossCheckpoints(t *testing.T) {
	const lines = 400_000
	b := small(fixture.New(t, fixture.Busybox, "cat"))
	b.Save()
	run := b.Command("run", b.ID)
	run.Stdin = strings.NewReader(fixture.Seq(lines))
	stdout, err := run.StdoutPipe()
	fixture.Check(t, err)
	fixture.Check(t, run.Start())
	// Nobody reads during a checkpoint, so every buffer on the way is full.
	var got strings.Builder
	var image string
	for range 2 {
		_, err := io.CopyN(&got, stdout, 300_000)
		fixture.Check(t, err)
		image = b.Checkpoint("--leave-running")
	}
	_, err = io.Copy(&got, stdout)
	if fixture.Check(t, err); run.Wait() != nil || got.String() != fixture.Seq(lines) {
		t.Errorf("%d of %d bytes came through, and it ended with %v", got.Len(), len(fixture.Seq(lines)), run.ProcessState)
	}

	// A clone has the input that had reached the guest, and then its own.
	twin := b.Twin()
	twin.Save()
	twin.Stdin = strings.NewReader("the end\n")
	result := twin.Call("restore", "--image-path", image, twin.ID)
	rest, ends := strings.CutSuffix(result.Stdout, "the end\n")
	if result.Status != 0 || !ends || !strings.Contains(fixture.Seq(lines)[600_000:], rest) {
		t.Errorf("the clone gave %v", result)
	}
}

func TestATerminalComesBack(t *testing.T) {
	b := small(fixture.Shell(t, "read -r first; echo got $first; read -r second; echo $first $second $(stty size)"))
	b.Spec.Process.Terminal = true
	b.Save()
	converse := func(b *fixture.Bundle, rows uint16, say, want string, args ...string) *fixture.Detached {
		d, master := onTerminal(t, b, args[0], append(args[1:], "--detach", b.ID)...)
		fixture.Check(t, unix.IoctlSetWinsize(int(master.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: 80}))
		fixture.Eventually(t, "the guest has the size", func() bool { return b.Output("stty size </dev/console") == fmt.Sprintln(rows, 80) })
		_, err := fmt.Fprintln(master, say)
		fixture.Check(t, err)
		for screen, line := bufio.NewReader(master), ""; line != want+"\r\n"; {
			line, err = screen.ReadString('\n')
			fixture.Check(t, err)
		}
		return d
	}
	converse(b, 24, "one", "got one", "run")
	expect(t, converse(b, 50, "two", "one two 50 80", "restore", "--image-path", b.Checkpoint()).Wait(), fixture.Result{})
}

func TestAPodAndAForwardedSocketCannotBeSaved(t *testing.T) {
	pod, forwarder := fixture.Idle(t).AsPod(0), small(fixture.Idle(t))
	socket := fixture.PublicDir(t, "s", 0o777) + "/s"
	listenForPeers(t, socket, 0o666)
	forwarding(t, forwarder, socket)
	forwarder.Bind(socket, "/s")
	for reason, b := range map[string]*fixture.Bundle{"the sandbox of a pod": pod, "a forwarded socket": forwarder} {
		b.Start()
		expectRefusal(t, b.Call("checkpoint", "--image-path", t.TempDir(), b.ID), reason)
		b.Output("true")
	}
}

func TestWhatCannotBeSavedIsRefusedAndRunsOn(t *testing.T) {
	b := small(fixture.New(t, fixture.GCC, "sh", "-c", "n=0; while echo $((n += 1)); do sleep 0.1; done"))
	data := b.Volume("/data")
	b.Save()
	image := filepath.Join(t.TempDir(), "image")
	refused := func(b *fixture.Bundle, reason string, flags ...string) {
		t.Helper()
		expectRefusal(t, b.Call(append([]string{"checkpoint", "--image-path", image, b.ID}, flags...)...), reason)
		if left, _ := os.ReadDir(image); len(left) > 0 {
			t.Errorf("after %q, the folder holds %v", reason, left)
		}
	}
	first := b.Create()
	refused(b, "cannot be checkpointed in created state")
	b.Must("start", b.ID)
	for _, flag := range []string{"--pre-dump", "--lazy-pages", "--auto-dedup", "--parent-path=p", "--page-server=a:1", "--status-fd=3", "--empty-ns=ipc"} {
		name, _, _ := strings.Cut(flag, "=")
		refused(b, name+" ", flag)
	}

	running := b.Detach("exec", "--detach", b.ID, "sleep", "86400")
	refused(b, "an exec or a sidecar is running")
	fixture.Check(t, unix.Kill(running.PID, unix.SIGTERM))
	running.Wait()

	sidecar := fixture.Shell(t, "sleep 86400").Beside(b, "net")
	sidecar.Start()
	refused(b, "an exec or a sidecar is running")
	refused(sidecar, "it runs in the VM of container "+b.ID)
	sidecar.Must("delete", "--force", sidecar.ID)

	b.Output("touch /data/lock; (exec 9</data/lock; flock 9; touch /data/held; exec sleep 86400) >/dev/null 2>&1 & until [ -e /data/held ]; do sleep 0.1; done; echo $! >/pid")
	refused(b, `it holds a lock on "/data/lock"`)
	lock, err := os.Open(data + "/lock")
	fixture.Check(t, err)
	defer lock.Close()
	if unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
		t.Error("the refusal has cost the container its lock")
	}
	b.Output("kill $(cat /pid); flock /data/lock true")

	fixture.Check(t, os.MkdirAll(image, 0o700))
	fixture.Check(t, unix.Mount("small", image, "tmpfs", 0, "size=4m"))
	refused(b, "no space left on device")
	fixture.Check(t, unix.Unmount(image, unix.MNT_DETACH))

	// A paused container stays so.
	b.Must("pause", b.ID)
	b.Checkpoint("--leave-running", "--tcp-established", "--work-path", t.TempDir(), "--empty-ns", "network")
	frozen := b.Must("ps", "--guest", b.ID) + fixture.ReadFile(t, first.StdoutPath)
	if time.Sleep(time.Second); b.State().Status != "paused" || b.Must("ps", "--guest", b.ID)+fixture.ReadFile(t, first.StdoutPath) != frozen {
		t.Errorf("it is %s, and has run on", b.State().Status)
	}
	b.Must("resume", b.ID)
	count := strings.Count(fixture.ReadFile(t, first.StdoutPath), "\n") + 3
	first.AwaitOutput(fmt.Sprintf("\n%d\n", count))
	if got := fixture.ReadFile(t, first.StdoutPath); !strings.HasPrefix(got, fixture.Seq(count)) {
		t.Errorf("its output is %q", got)
	}
}

func TestALockInTheRootAndItsWaiterAreSaved(t *testing.T) {
	b := fixture.New(t, fixture.GCC, "sh", "-c", `exec 9>/tmp/lock; flock 9; flock /tmp/lock echo got it 9>&- &
		until grep -qs '^73 ' /proc/$!/syscall; do sleep 0.1; done; echo waiting
		until [ -e /tmp/go ]; do sleep 0.1; done; echo releasing; flock -u 9; wait`)
	b.Grant("CAP_SYS_PTRACE")
	saved := b.Start()
	saved.AwaitOutput("waiting")
	b.Must("checkpoint", b.ID)
	restored := b.Detach("restore", "--detach", b.ID)
	expect(t, b.Exec("flock -n /tmp/lock true"), fixture.Result{Status: 1})
	fixture.WriteFile(t, b.Rootfs+"/tmp/go", "", 0o644)
	expect(t, restored.Wait(), fixture.Result{Stdout: "releasing\ngot it\n"})
}
