package engines

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/opencontainers/cgroups"

	"github.com/csbx/csbx/test/internal/known"
)

// withoutTheShim is what differs where an engine runs csbx-runtime in runc's place.
var withoutTheShim = known.List{"the stock shim and conmon read the host's cgroup, which holds the VM": {"stats", "OOMKilled"}}

func flags(s *session) {
	s.write("seccomp.json", `{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["symlink", "symlinkat"], "action": "SCMP_ACT_ERRNO"}]}`)
	s.write("bound", "bound")
	init := "--init"
	if s.client == "nerdctl" {
		init = "--init --init-binary tini-static"
	}
	s.runFacts(strings.Join([]string{
		"-u 1234:5678 --group-add 42 -w /var -e GREETING=hello --hostname box --add-host peer:192.0.2.9",
		"--read-only --tmpfs /scratch:size=1m,mode=1777 --shm-size 32m --network none", init,
		"--mount type=bind,src=" + s.path("bound") + ",dst=/bound,readonly",
		"--cap-drop ALL --cap-add NET_ADMIN --ulimit nofile=100:200 --ulimit nproc=300 --sysctl net.ipv4.ip_default_ttl=33",
		"--security-opt no-new-privileges --security-opt seccomp=" + s.path("seccomp.json"),
	}, " "), []fact{
		{"echo $(id -G) $(id -u) $PWD $GREETING $(hostname)", "5678 42 1234 /var hello box"},
		{"echo $HOME; grep peer /etc/hosts", ""},
		{"touch /home/file", "touch: /home/file: Read-only file system"},
		{"cat /bound", "bound"},
		{"awk '$2 == \"/bound\" { print substr($4, 1, 2) }' /proc/mounts", "ro"},
		{"df -k /scratch /dev/shm | awk 'NR > 1 { print $2 }'", "1024\n32768"},
		{"touch /scratch/file && ln -s file /scratch/link", "ln: /scratch/link: Operation not permitted"},
		{"ls /sys/class/net | grep -E '^(lo|eth)'; ip route", "lo"},
		{"echo $PPID", "1"},
		{"grep CapBnd /proc/self/status", "CapBnd:\t0000000000001000"},
		{"grep -E '^(Cap|Seccomp:|NoNewPrivs)' /proc/self/status", ""},
		{"echo $(ulimit -Sn) $(ulimit -Hn)", "100 200"},
		{"cat /proc/sys/net/ipv4/ip_default_ttl", "33"},
	})
}

func privileged(s *session) {
	if !s.csbx && strings.Contains(s.try("run --rm --privileged", busybox, "true").Stderr, "unable to apply caps") {
		s.t.Skip("this engine asks runc for capabilities that the machine lacks")
	}
	s.runFacts("--privileged", []fact{
		{"mount -t tmpfs none /tmp && echo mounted", "mounted"},
		{"ip link set lo mtu 1400 && cat /sys/class/net/lo/mtu", "1400"},
		{"grep Seccomp: /proc/self/status", "Seccomp:\t0"},
		{"awk '$2 == \"/sys\" { print substr($4, 1, 2) }' /proc/mounts", "rw"},
	})
}

// limitFacts reads limits by cgroup v2's names, or else by v1's: a guest has v2
// whatever the host has.
func limitFacts(memory, quota, pids int) []fact {
	read := func(v2, v1 string) string {
		return fmt.Sprintf("cd /sys/fs/cgroup; cat %s %s 2>/dev/null | cut -d' ' -f1", v2, v1)
	}
	return []fact{
		{read("memory.max", "memory/memory.limit_in_bytes"), fmt.Sprint(memory << 20)},
		{read("cpu.max", "cpu/cpu.cfs_quota_us"), fmt.Sprint(quota)},
		{read("pids.max", "pids/pids.max"), fmt.Sprint(pids)},
	}
}

func limits(s *session) {
	s.startIdle("-m 128m --cpus 0.9 --cpuset-cpus 0 --pids-limit 12")
	s.execFacts("", append(limitFacts(128, 90000, 12), fact{"nproc", "1"}))

	stats := s.must("stats --no-stream --format", "{{.MemUsage}} {{.PIDs}}", "main")
	var differences known.List
	if s.csbx && !s.viaShim {
		differences = withoutTheShim
	}
	differences.Judge(s.t, "stats", known.Outcome{Passed: regexp.MustCompile(`^[\d.]+ ?[kKM]i?B / (128MiB|134.2MB) 2$`).MatchString(stats), Output: stats})

	if s.client == "docker" && (s.csbx || !cgroups.IsCgroup2UnifiedMode()) { // runc refuses only on cgroup v1.
		s.sh("dd if=/dev/zero of=/dev/shm/held bs=1M count=24")
		s.wantMatch("a limit below the usage", s.try("update -m 16m --memory-swap 16m main").Stderr, "unable to set memory limit")
	}
	if s.client != "podman" { // Podman 4.3 cannot update the pids limit.
		s.must("update -m 96m --memory-swap 96m --cpus 0.8 --pids-limit 10 main")
		s.execFacts("", limitFacts(96, 80000, 10))
	}
	s.wantMatch("forking past the limit", s.try("exec main sh -c", "for i in $(seq 20); do sleep 1 & done").Stderr, "can't fork")
}

func outOfMemory(s *session) {
	const limit = "-m 128m --memory-swap 128m"
	result := s.try("run --name main "+limit, busybox, "sh", "-c", "probe touch 100 && exec probe touch 256")
	s.want("within the limit", result.Stdout, "touched 100\n")
	s.want("exit code", result.Status, 137)
	flag := func() string { return s.inspect("main", "{{.State.OOMKilled}}") }
	if s.csbx && !s.viaShim {
		withoutTheShim.Judge(s.t, "OOMKilled", known.Outcome{Passed: flag() == "true"})
	} else if s.client == "docker" && s.viaShim { // nerdctl has no such flag.
		s.waitFor("OOMKilled", "true", flag)
	}
}

// refusals covers what cannot cross a VM's boundary.
func refusals(s *session) {
	refused := map[string]string{
		"--network host":        "host.*network|network.*host",
		"--pid host":            "host.*(pid|PID)|(pid|PID).*host",
		"--device /dev/kmsg":    "/dev/kmsg",
		"--pid container:other": "pid namespace.*add --network container:",
	}
	s.must("run -d --name other", busybox, "sleep", "1000")
	for flags, message := range refused {
		result := s.try("run --rm "+flags, busybox, "echo", "ran")
		s.want(flags+": stdout", result.Stdout, "")
		s.wantMatch(flags, result.Stderr, message)
		// Each engine's code for a fault of the runtime. 127 would blame the command.
		s.want(flags+": exit code", result.Status, map[string]int{"docker": 125, "podman": 126, "nerdctl": 1}[s.client])
	}
}

func hostIPC(s *session) {
	s.host.WriteFile(s.t, "/dev/shm/of-the-host", "")
	defer s.host.Must(s.t, "rm", "-f", "/dev/shm/of-the-host", "/dev/shm/of-the-container")
	s.startIdle("--ipc host")
	size, err := strconv.Atoi(s.sh("dd if=/dev/zero of=/dev/shm/of-the-container bs=1M count=70; df -m /dev/shm | awk 'NR > 1 { print $2 }'"))
	s.check(err)
	s.want("/dev/shm has over 1 GiB", size > 1024, true)
	s.want("its files", s.sh("ls /dev/shm"), "of-the-container")
	s.want("the host's files", s.host.Run(s.t, "", "test", "-e", "/dev/shm/of-the-container").Status, 1)
	if s.viaShim {
		s.host.Must(s.t, "sh", "-c", "grep -q -e '--ipc host.*private' /run/containerd/io.containerd.runtime.v2.task/*/*/log.json")
	}
}
