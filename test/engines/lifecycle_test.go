package engines

import (
	"fmt"
	"strings"
)

func lifecycle(s *session) {
	const script = `trap "echo got USR1" USR1; trap "echo got HUP >&2" HUP; ` + idle
	s.must("run -d --name main", busybox, "sh", "-c", script)
	logs := func() string {
		result := s.try("logs main")
		return result.Stdout + "|" + result.Stderr
	}
	s.waitFor("the log", "ready\n|", logs)
	if s.client != "nerdctl" { // Its kill waits for the container to end.
		s.must("kill -s USR1 main")
		s.must("kill -s HUP main")
		s.waitFor("the log", "ready\ngot USR1\n|got HUP\n", logs)
	}
	// On csbx this lists the host's processes for the container, not the guest's.
	// Podman cannot do that, but given options of ps it runs ps in the container.
	s.wantMatch("top", s.must("top main -ef"), `PID.*\n.+`)

	s.must("pause main")
	s.want("paused", s.inspect("main", "{{.State.Status}}"), "paused")
	s.want("exec while paused fails", s.try("exec main true").Status != 0, true)
	s.must("unpause main")
	s.want("resumed", s.inspect("main", "{{.State.Status}}"), "running")

	// A timeout longer than the test's patience: only the trap can end this in time.
	s.must("stop -t 10000 main")
	s.want("exit code", s.must("wait main"), 7)
}

func attach(s *session) {
	s.must("run -d -i --name main", busybox, "sh", "-c", `read -r line; echo "read $line"; read -r line; exit 6`)
	client := s.spawn("attach main")
	client.send("one\n")
	client.await("read one")
	client.send("two\n")
	s.same("the client's exit code", client.wait())
	s.want("exit code", s.must("wait main"), 6)

	// The first process of a pid namespace ignores a signal that it has no handler for.
	s.must("run -d --name stubborn", busybox, "sleep", "1000")
	s.must("stop -t 1 stubborn")
	s.want("after SIGTERM and SIGKILL", s.must("wait stubborn"), 137)

	s.must("run -d --name frozen", busybox, "sleep", "1000")
	s.must("pause frozen")
	s.must("kill frozen")
	s.same("killed while paused", s.must("wait frozen"))
}

func healthAndRestartPolicy(s *session) {
	s.must("run -d --name main --restart on-failure:3 --health-interval 1s --health-retries 100 --health-cmd", "test -e /healthy",
		busybox, "sh", "-c", "[ -e /failed ] || { touch /failed; exit 1; }; touch /healthy; "+idle)
	s.waitFor("the state", "1 healthy", func() string { return s.inspect("main", "{{.RestartCount}} {{.State.Health.Status}}") })
}

func dockerSurvivesContainerd(s *session) {
	s.must("run -d --name main -v "+s.dir+":/w", busybox, "sh", "-c", "echo before; until [ -e /w/go ]; do sleep 0.1; done; echo during; touch /w/done; "+idle)
	logs := func() string { return s.must("logs main") }
	s.waitFor("the log", "before", logs)

	s.containerd.Stop(s.t)
	s.write("go", "")
	s.waitFor("progress without containerd", "", func() string { return s.read("done") })
	s.containerd.Start(s.t)

	s.waitFor("the log", "before\nduring\nready", logs)
	s.waitFor("exec", "hi\n", func() string { return s.try("exec main echo hi").Stdout })
	s.must("stop -t 10000 main")
	s.want("exit code", s.must("wait main"), 7)
}

func lostVM(s *session) {
	client := s.spawn("run --name main", busybox, "sh", "-c", idle)
	client.await("ready")
	s.host.Must(s.t, "kill", "-KILL", s.onlyProcess("qemu-system|firecracker"))
	s.want("the client's exit code is zero", client.wait() == 0, false)
	s.wantMatch("the container's exit code", s.must("wait main"), `^[1-9]\d*$`)
}

// onlyProcess returns the pid of the one process in the case's own host whose name matches.
func (s *session) onlyProcess(pattern string) string {
	s.t.Helper()
	var pids []string
	s.waitFor("the number of processes named "+pattern, "1", func() string {
		pids = strings.Fields(s.host.Run(s.t, "", "pgrep", pattern).Stdout)
		return fmt.Sprint(len(pids))
	})
	return pids[0]
}

// inventory lists what a container could leave behind in the host.
func (s *session) inventory() string {
	return s.host.Must(s.t, "sh", "-c", `
		ps -e -o comm= | sort
		cut -d' ' -f5 /proc/self/mountinfo | sort
		ls /sys/class/net
		find /sys/fs/cgroup -type d | sort
		find /run/containerd/s /run/containerd/csbx /run/csbx -mindepth 1 2>/dev/null | sort`)
}

func leaks(s *session) {
	// The first run makes what engines keep: a bridge, parent cgroups, folders.
	s.must("run --rm", busybox, "true")
	s.waitFor("the first container's end", "false", func() string {
		return fmt.Sprint(s.host.Run(s.t, "", "pgrep", "containerd-shim|conmon").Status == 0)
	})
	before := s.inventory()
	for i := range 50 {
		if i%5 == 0 {
			s.startIdle("")
			s.removeContainers(s.t)
		} else {
			s.must("run --rm", busybox, "true")
		}
	}
	s.waitFor("what is left", "", func() string { return missingFrom(before, s.inventory()) })
}

// missingFrom returns the lines that after has more of than before.
func missingFrom(before, after string) string {
	count := map[string]int{}
	for line := range strings.SplitSeq(before, "\n") {
		count[line]++
	}
	var extra []string
	for line := range strings.SplitSeq(after, "\n") {
		if count[line]--; count[line] < 0 {
			extra = append(extra, line)
		}
	}
	return strings.Join(extra, "\n")
}
