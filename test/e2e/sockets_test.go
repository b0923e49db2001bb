package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// sshAdd is the host's program, with the host's libraries.
const sshAdd = "/host/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 --library-path /host/lib/x86_64-linux-gnu /host/bin/ssh-add"

// startSSHAgent runs one as the user 1234, and returns the way to end it.
func startSSHAgent(t *testing.T, socket string) (stop func()) {
	agent := exec.Command("ssh-agent", "-D", "-a", socket)
	agent.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1234, Gid: 1234}}
	said, err := agent.StdoutPipe()
	fixture.Check(t, errors.Join(err, agent.Start()))
	stop = func() { _ = agent.Process.Signal(unix.SIGTERM); _ = agent.Wait() }
	t.Cleanup(stop)
	_, err = said.Read(make([]byte, 4096))
	fixture.Check(t, err)
	return stop
}

// listenForPeers makes a socket of root and the group 77, and tells who connects.
func listenForPeers(t *testing.T, path string, mode os.FileMode) <-chan unix.Ucred {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	fixture.Check(t, errors.Join(err, os.Chown(path, 0, 77), os.Chmod(path, mode)))
	t.Cleanup(func() { listener.Close() })
	peers := make(chan unix.Ucred, 16)
	go func() {
		for conn, err := listener.AcceptUnix(); err == nil; conn, err = listener.AcceptUnix() {
			raw, _ := conn.SyscallConn()
			_ = raw.Control(func(fd uintptr) {
				if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
					peers <- *peer
				}
			})
			conn.Close()
		}
	}()
	return peers
}

func forwarding(t *testing.T, b *fixture.Bundle, patterns ...string) {
	fixture.WriteFile(t, b.Dir+"/config.toml", fmt.Sprintf("forward_sockets = ['%s']", strings.Join(patterns, "', '")), 0o644)
	b.Flags = append(b.Flags, "--config", b.Dir+"/config.toml", "--log", b.Dir+"/log")
	b.Bind("/usr", "/host", "ro")
}

func socketHelpers(b *fixture.Bundle) []int {
	return slices.DeleteFunc(b.HostPIDs(), func(pid int) bool {
		command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		return !strings.HasPrefix(string(command), "csbx-socket\x00")
	})
}

func hasEnded(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err != nil || strings.Contains(string(stat), ") Z ")
}

func TestForwardedSockets(t *testing.T) {
	b, dir := fixture.Idle(t), fixture.PublicDir(t, "s", 0o777)
	stopAgent := startSSHAgent(t, dir+"/agent.1")
	fixture.ShellIn(t, dir, "mkdir folder; ssh-keygen -q -t ed25519 -N '' -C the-key -f folder/key; ln -s ../unlisted folder/link.sock")
	ofRoot, ofGroup := listenForPeers(t, dir+"/folder/root.sock", 0o600), listenForPeers(t, dir+"/folder/group.sock", 0o660)
	unlisted, neighbour := listenForPeers(t, dir+"/unlisted", 0o666), listenForPeers(t, dir+"/folder/neighbour", 0o666)
	forwarding(t, b, dir+"/agent.*", dir+"/folder/*.sock")
	b.Bind(dir+"/folder", "/folder", "ro")
	b.Bind(dir+"/agent.1", "/run/agent", "ro")
	b.Bind(dir+"/folder/link.sock", "/run/link")
	b.Start()
	ask := func(b *fixture.Bundle, socket, args string, flags ...string) fixture.Result {
		return b.Exec("SSH_AUTH_SOCK="+socket+" "+sshAdd+" "+args+" 2>&1", flags...)
	}
	wantAnswer := func(t *testing.T, got fixture.Result, words string) {
		t.Helper()
		if !strings.Contains(got.Stdout, words) {
			t.Errorf("got %v\nwant %q", got, words)
		}
	}

	t.Run("an ssh-agent serves its owner and root", func(t *testing.T) {
		b := b.In(t)
		wantAnswer(t, ask(b, "/run/agent", "/folder/key"), "Identity added")
		wantAnswer(t, ask(b, "/run/agent", "-l", "--user", "1234"), "the-key")
		wantAnswer(t, ask(b, "/run/agent", "-l", "--user", "99"), "Permission denied")
		fixture.ShellIn(t, dir, "SSH_AUTH_SOCK=agent.1 ssh-add -T folder/key.pub")
	})
	t.Run("the server sees no more than the mode asks for", func(t *testing.T) {
		b := b.In(t)
		expect(t, b.Exec("stat -c '%F %a %u:%g' /folder/group.sock"), fixture.Result{Stdout: "socket 660 0:77\n"})
		ask(b, "/folder/root.sock", "-l")
		ask(b, "/folder/group.sock", "-l")
		if len(ofRoot) != 1 || len(ofGroup) != 1 {
			t.Fatalf("the servers had %d and %d connections", len(ofRoot), len(ofGroup))
		}
		if owner, member := <-ofRoot, <-ofGroup; owner.Uid != 0 || owner.Gid < 1<<30 || member.Uid < 1<<30 || member.Gid != 77 {
			t.Errorf("the servers saw %+v and %+v", owner, member)
		}
	})
	t.Run("no other socket is reached", func(t *testing.T) {
		wantAnswer(t, ask(b.In(t), "/run/link", "-l"), "Connection refused")
		wantAnswer(t, ask(b.In(t), "/folder/neighbour", "-l"), "Connection refused")
		if log := fixture.ReadFile(t, b.Dir+"/log"); len(unlisted)+len(neighbour) > 0 || !strings.Contains(log, "not in forward_sockets") {
			t.Errorf("%d connections came, and the log is %q", len(unlisted)+len(neighbour), log)
		}
	})
	helpers := socketHelpers(b)
	t.Run("the helpers are confined", func(t *testing.T) {
		if len(helpers) != 3 {
			t.Fatalf("the container's cgroup has the helpers %v", helpers)
		}
		for _, pid := range helpers {
			// Its socket and the directory of its descriptors are detached mounts, which show as /.
			got := fixture.ShellIn(t, fmt.Sprintf("/proc/%d", pid), `ls -A root/
				grep -hE '^(CapPrm|CapEff|NoNewPrivs|Seccomp|Groups):' task/*/status | sort -u
				for ns in mnt pid net ipc uts; do [ $(readlink ns/$ns) != $(readlink /proc/self/ns/$ns) ]; done
				readlink fd/* | grep ^/ | grep -v -e /log$ -e ^/dev/null -e ^/$ || true`)
			const want = "CapEff: 0000000000000000 CapPrm: 0000000000000000 Groups: NoNewPrivs: 1 Seccomp: 2"
			if strings.Join(strings.Fields(got), " ") != want {
				t.Errorf("a helper has\n%s", got)
			}
		}
	})
	t.Run("what takes a socket's name later is not reached", func(t *testing.T) {
		stopAgent()
		fixture.Check(t, os.Symlink("unlisted", dir+"/agent.1"))
		got := ask(b.In(t), "/run/agent", "-l")
		if log := fixture.ReadFile(t, b.Dir+"/log"); got.Status == 0 || len(unlisted) > 0 || !strings.Contains(log, "restart the container") {
			t.Errorf("got %v, and the log is %q", got, log)
		}
	})
	b.Must("kill", b.ID, "KILL")
	for _, pid := range helpers {
		fixture.Eventually(t, "a helper has ended with its sandbox", func() bool { return hasEnded(pid) })
	}
}

func TestAPodsMemberHasItsOwnSockets(t *testing.T) {
	pod, socket := fixture.Idle(t).AsPod(0), filepath.Join(fixture.PublicDir(t, "s", 0o777), "agent")
	pod.Start()
	startSSHAgent(t, socket)
	start := func() (member *fixture.Bundle, helper int) {
		b := fixture.Shell(t, "SSH_AUTH_SOCK=/agent "+sshAdd+" -l; exec sleep 86400").InPod(pod)
		b.Bind(socket, "/agent")
		forwarding(t, b, socket)
		b.Start().AwaitOutput("no identities")
		return b, socketHelpers(b)[0]
	}

	member, helper := start()
	member.Must("kill", member.ID, "KILL")
	fixture.Eventually(t, "the helper has ended with its container", func() bool { return hasEnded(helper) })

	// Stopped, it stands for one whose guest does not let go.
	member, helper = start()
	fixture.Check(t, unix.Kill(helper, unix.SIGSTOP))
	if member.Must("delete", "--force", member.ID); !hasEnded(helper) {
		t.Error("the helper has outlived its container's deletion")
	}
}
