package engines

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
)

// These cases use containerd's task API through ctr.

// watchEvents subscribes to the daemon's events.
func (s *session) watchEvents() *background {
	events := s.spawn("events")
	s.waitFor("the subscription", "true", func() string {
		s.must("namespaces label default subscribed=yes")
		return fmt.Sprint(strings.Contains(events.String(), "/namespaces/update"))
	})
	return events
}

// wantEvents waits for a task's deletion and matches the topics up to that.
// After it the daemon itself may repeat the exit, when it cleans up the shim.
func (s *session) wantEvents(events *background, pattern string) {
	s.t.Helper()
	if !s.csbx {
		return // The stock shim can exit before it has published its last events.
	}
	events.await("/tasks/delete")
	var topics []string
	for _, match := range regexp.MustCompile(` /tasks/(\S+)`).FindAllStringSubmatch(events.String(), -1) {
		topics = append(topics, match[1])
	}
	s.wantMatch("events", strings.Join(topics[:slices.Index(topics, "delete")+1], " "), "^"+pattern+"$")
}

func (s *session) taskStatus() string {
	fields := strings.Fields(s.must("tasks list"))
	return fields[len(fields)-1]
}

func (s *session) bindFlag() string {
	return "--mount type=bind,src=" + s.dir + ",dst=/w,options=rbind:rw"
}

func task(s *session) {
	events := s.watchEvents()
	client := s.spawn("run --rm --memory-limit 134217728", busybox, "main", "sh", "-c", `read -r line; echo "read $line"; `+idle)
	client.send("hi\n")
	client.await("read hi\nready\n")

	result := s.try("tasks exec --exec-id plain main sh -c", "cat /proc/sys/kernel/random/boot_id; echo err >&2; exit 4")
	s.want("the kernel is the host's", s.sharesKernel(result.Stdout), !s.csbx)
	s.want("exec", fmt.Sprint(result.Stderr, result.Status), "err\n4")
	s.want("on a terminal", s.useTerminal(s.spawnOnTerminal("tasks exec -t --exec-id terminal main sh -c", terminalScript)), 5)

	metrics := s.must("tasks metrics main")
	s.wantMatch("the memory limit", metrics, `memory\.(limit_in_bytes|usage_limit) +134217728`)
	s.wantMatch("the processes", metrics, `pids\.current +2\b`)

	s.must("tasks pause main")
	s.want("paused", s.taskStatus(), "PAUSED")
	s.must("tasks resume main")

	signalled := s.spawn("tasks exec --exec-id signalled main sh -c", `trap "exit 8" USR1; echo started; while :; do sleep 0.1; done`)
	signalled.await("started")
	s.wantMatch("ps", s.must("tasks ps main"), "signalled")
	s.must("tasks kill --exec-id signalled -s USR1 main")
	s.want("a signalled exec", signalled.wait(), 8)

	last := s.spawn("tasks exec --exec-id last main sh -c", "echo started; exec sleep 1000")
	last.await("started")
	s.must("tasks kill main")
	s.want("exit code", client.wait(), 7)
	last.wait()

	const exec = "exec-added exec-started exit "
	s.wantEvents(events, "create start "+exec+exec+"paused resumed "+exec+exec+"exit delete")
	if s.csbx { // Before 1.7.22 the stock shim sent these two in either order.
		s.wantMatch("the last exec's exit comes first", events.String(), `"id":"last".*"exit_status":137(?s:.*)"id":"main".*"exit_status":7`)
	}
}

func taskOutOfMemory(s *session) {
	events := s.watchEvents()
	// The shell outlives the kill, since the stock shim can lose an OOM event that an exit follows.
	script := "probe touch 256; echo $?; sleep 1"
	if s.csbx {
		script = "exec probe touch 256"
	}
	result := s.try("run --rm --memory-limit 67108864", busybox, "main", "sh", "-c", script)
	s.wantMatch("the status", fmt.Sprint(result.Stdout, result.Status), "^137")
	s.wantEvents(events, "create start (oom )+exit delete")
}

func taskLoggers(s *session) {
	s.write("logger", "#!/bin/sh\ntrap '' TERM\nexec 5>&-\ncat <&3 >\"$2.out\" & cat <&4 >\"$2.err\"; wait\n")
	s.check(os.Chmod(s.path("logger"), 0o755))
	const script = "echo out; echo err >&2"

	if s.csbx { // The stock shim loses what stderr says after stdout has ended.
		s.must("run -d --log-uri file://"+s.path("file"), busybox, "file", "sh", "-c", "echo out; exec >&-; sleep 1; echo err >&2")
		s.waitFor("a file", "[err out]", func() string { return fmt.Sprint(slices.Sorted(strings.FieldsSeq(s.read("file")))) })
	}

	s.must("run -d --log-uri binary://"+s.path("logger")+"?to="+s.path("binary"), busybox, "binary", "sh", "-c", script)
	s.waitFor("a logger", "out err", func() string { return s.read("binary.out") + " " + s.read("binary.err") })

	s.must("run -d --null-io "+s.bindFlag(), busybox, "null", "sh", "-ec", script+"; cat; touch /w/null")
	s.waitFor("no streams", "", func() string { return s.read("null") })
}

// leaveCreated uses a pid file that cannot be written, which makes ctr give up
// between create and start.
func (s *session) leaveCreated() {
	s.t.Helper()
	s.want("ctr's exit code", s.try("run -d --null-io --pid-file /missing/pid "+s.bindFlag(), busybox, "main", "touch", "/w/ran").Status, 1)
	s.want("the status", s.taskStatus(), "CREATED")
}

func taskNeverStarted(s *session) {
	events := s.watchEvents()
	s.leaveCreated()
	s.must("tasks delete --force main")
	s.wantEvents(events, "create exit delete")
	s.wantMatch("the command's file", s.read("ran"), "no such file")
}

func daemonRestart(s *session) {
	s.must("run -d --log-uri file://"+s.path("log")+" "+s.bindFlag(), busybox, "main", "sh", "-c",
		"echo before; until [ -e /w/go ]; do sleep 0.1; done; echo during; "+idle)
	log := func() string { return s.read("log") }
	s.waitFor("the log", "before", log)

	s.containerd.Stop(s.t)
	s.write("go", "")
	s.waitFor("the log without containerd", "before\nduring\nready", log)
	s.containerd.Start(s.t)

	events := s.watchEvents()
	s.want("exec", s.must("tasks exec --exec-id e main echo hi"), "hi")
	s.must("tasks kill main")
	s.waitFor("the status", "STOPPED", s.taskStatus)
	events.await(`"exit_status":7`)
	s.wantMatch("a second kill", s.try("tasks kill main").Stderr, "process already finished: not found")
	s.wantMatch("exit code", fmt.Sprint(s.try("tasks delete main")), `exit code 7|^status 7\n`)
}

func runtimeOptions(s *session) {
	s.write("profile.toml", csbxConfig()+`profile = "c-run"`)
	s.write("bad.toml", "no_such_key = 1")
	run := func(config string, command ...string) string {
		result := s.try("run --rm --runtime-config-path "+config, append([]string{busybox, "main"}, command...)...)
		return result.Stdout + result.Stderr
	}
	s.wantMatch("a bad file", run(s.path("bad.toml"), "true"), "no_such_key")
	s.wantMatch("a missing file", run(s.path("missing.toml"), "true"), `missing\.toml`)

	s.must("run -d --log-uri file://"+s.path("log")+" --runtime-config-path "+s.path("profile.toml"), busybox, "main",
		"sh", "-c", "ulimit -n; exec sleep 1000")
	s.waitFor("c-run's limit on open files", "256", func() string { return s.read("log") })
}

func appArmor(s *session) {
	s.want("an engine's default profile", s.must("run --rm --apparmor-profile docker-default", busybox, "default", "echo", "ran"), "ran")
	result := s.try("run --rm --apparmor-profile custom", busybox, "custom", "echo", "ran")
	s.want("a custom profile: stdout", result.Stdout, "")
	s.wantMatch("a custom profile", result.Stderr, `AppArmor.*custom|custom.*AppArmor`)
}
