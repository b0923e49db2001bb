package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestTheGuestEnforcesTheSpec(t *testing.T) {
	b := fixture.Shell(t, `
		echo "user $(id -u) $(id -G) $(umask) $(hostname) $HOME"
		grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status
		echo "files $(ulimit -Sn) $(ulimit -Hn)"
		echo "sysctls $(cat /proc/sys/net/ipv4/ip_default_ttl /proc/sys/kernel/msgmax | xargs)"
		echo "cgroup $(cd /sys/fs/cgroup && cat cpu.max pids.max | xargs)"
		echo "masked [$(cat /secret)]"
		touch /tmp/x; mkdir /home/x; ln -s a /home/x; echo "link $?"; touch /home/x; echo "touch $?"
		cat /dev/absent; true </dev/allowed
		sh -c 'for n in $(seq 20); do sleep 86400 & done' 2>&1 | head -n 1 | grep -o "can't fork"`)
	fixture.WriteFile(t, b.Rootfs+"/secret", "secret", 0o644)
	fixture.Check(t, unix.Chmod(b.Rootfs+"/home", 0o777))
	process, linux := b.Spec.Process, b.Spec.Linux
	process.User = specs.User{UID: 1234, GID: 99, AdditionalGids: []uint32{7}, Umask: new(uint32(0o27))}
	process.Capabilities = &specs.LinuxCapabilities{Bounding: []string{"CAP_KILL"}}
	process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 77, Hard: 88}}
	linux.Sysctl = map[string]string{"net.ipv4.ip_default_ttl": "33", "kernel.msgmax": "4444"}
	linux.MaskedPaths, linux.ReadonlyPaths = append(linux.MaskedPaths, "/secret"), append(linux.ReadonlyPaths, "/tmp")
	linux.Devices = []specs.LinuxDevice{{Path: "/dev/absent", Type: "c", Major: 10, Minor: 666}, {Path: "/dev/allowed", Type: "c", Major: 10, Minor: 229}}
	linux.Resources.Devices = append(linux.Resources.Devices, specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(10)), Minor: new(int64(229)), Access: "r"})
	linux.Resources.Pids = &specs.LinuxPids{Limit: new(int64(12))}
	linux.Resources.CPU = &specs.LinuxCPU{Quota: new(int64(90000)), Period: new(uint64(100000))}
	linux.Seccomp = &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Syscalls: []specs.LinuxSyscall{
		{Names: []string{"mkdir", "mkdirat"}, Action: specs.ActErrno, ErrnoRet: new(uint(unix.EMLINK))},
		{Names: []string{"symlink", "symlinkat"}, Action: specs.ActKillProcess},
	}}
	expect(t, b.Run(), fixture.Result{
		Stdout: "user 1234 99 7 0027 sandbox /\nCapBnd:\t0000000000000020\nNoNewPrivs:\t1\nSeccomp:\t2\nfiles 77 88\n" +
			"sysctls 33 4444\ncgroup 90000 100000 12\nmasked []\nlink 159\ntouch 0\ncan't fork\n",
		Stderr: "touch: /tmp/x: Read-only file system\nmkdir: can't create directory '/home/x': Too many links\nBad system call\n" +
			"cat: can't open '/dev/absent': Operation not permitted\n",
	})
}

// touchMemory is a command that uses so many MiB at once.
func touchMemory(mib int) string {
	return fmt.Sprintf("dd if=/dev/zero of=/dev/null bs=%dM count=1 2>/dev/null", mib)
}

func TestTheGuestsOOMKillerMeetsTheLimit(t *testing.T) {
	b := fixture.Shell(t, touchMemory(100)+" && echo fits && exec "+touchMemory(256)).WithMemory(128)
	process := b.Start()
	// A kill by the host would lose the sandbox, with 255 and a reason.
	expect(t, process.Wait(), fixture.Result{Stdout: "fits\n", Status: 137})
	if events := b.Must("events", "--interval", "0", b.ID); strings.Count(events, `"type":"oom"`) != 1 {
		t.Errorf("the events are %q, want one OOM", events)
	}
}

func TestAWorkloadWithNoLimitCannotStarveTheAgent(t *testing.T) {
	b := fixture.Shell(t, touchMemory(100)+` && echo fits; (for n in 1 2 3; do tail /dev/zero & done; wait) 2>/dev/null; echo alive`)
	b.Configure(`default_memory = "256m"`)
	if got := b.Run(); got.Status != 0 || got.Stdout != "fits\nalive\n" || strings.Count(got.Stderr, "\n") != 1 || !strings.Contains(got.Stderr, "default_memory") {
		t.Errorf("got %v", got)
	}
}

func TestUserNamespaceMappingsApplyInTheGuest(t *testing.T) {
	b := fixture.Shell(t, `id -u; touch /w/made; echo reopened >/dev/stdout`)
	dir := b.Volume("/w")
	mapping := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 100000, Size: 65536}}
	linux := b.Spec.Linux
	linux.Namespaces = append(linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace})
	linux.UIDMappings, linux.GIDMappings = mapping, mapping
	fixture.Check(t, unix.Chown(b.Rootfs, 100000, 100000))
	expect(t, b.Run(), fixture.Result{Stdout: "0\nreopened\n"})
	expectOwner(t, dir+"/made", 100000, 100000)
}

// onHostWith makes the runtime read these values in place of the machine's
// sysctls. They are plain files, in a mount namespace that only it has.
func onHostWith(t *testing.T, b *fixture.Bundle, sysctls map[string]string) {
	dir, script := t.TempDir(), ""
	for name, value := range sysctls {
		fixture.WriteFile(t, filepath.Join(dir, name), value+"\n", 0o644)
		script += fmt.Sprintf("mount --bind %s/%s /proc/sys/%[2]s; ", dir, name)
	}
	b.Program = filepath.Join(dir, "runtime")
	fixture.WriteFile(t, b.Program, fmt.Sprintf("#!/bin/sh\nexec unshare --mount sh -ec '%sexec \"$@\"' sh %s \"$@\"\n", script, fixture.Runtime(t)), 0o755)
}

func TestTheGuestHasAtLeastTheHostsKernelLimits(t *testing.T) {
	expect := func(b *fixture.Bundle, want string) {
		t.Helper()
		got := b.Output("cd /proc/sys; cat vm/max_map_count fs/inotify/max_user_instances fs/inotify/max_user_watches kernel/pid_max; ulimit -Hn")
		fixture.Expect(t, "the guest's limits", strings.Join(strings.Fields(got), " "), want)
	}
	b := fixture.Idle(t)
	b.Spec.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 1024, Hard: 2000000}}
	onHostWith(t, b, map[string]string{
		"vm/max_map_count": "262144", "fs/inotify/max_user_instances": "8192", "fs/inotify/max_user_watches": "100",
		"kernel/pid_max": "4194304", "fs/nr_open": "2000000",
	})
	b.Start()
	expect(b, "262144 8192 65536 4194304 2000000")

	clone := b.Twin()
	onHostWith(t, clone, map[string]string{"vm/max_map_count": "1048576", "fs/inotify/max_user_instances": "128", "fs/inotify/max_user_watches": "524288"})
	clone.Restore(b.Checkpoint())
	expect(clone, "1048576 8192 524288 4194304 2000000")
}
