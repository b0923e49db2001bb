package profiles

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

const showLimits = `cd /sys/fs/cgroup; cat memory.max memory.swap.max cpu.max pids.max; cut -d' ' -f2- io.max; ulimit -n; ulimit -u; ulimit -t; ulimit -v`

func TestPrivilegedContainerUnderBuild(t *testing.T) {
	b := confine(t, fixture.Shell(t, `trap 'exit 7' TERM; echo ready; sleep 86400 & wait`), "c-build")
	b.Grant("CAP_SYS_ADMIN", "CAP_SYS_PTRACE", "CAP_SYS_RESOURCE")
	b.Spec.Linux.ReadonlyPaths, b.Spec.Linux.MaskedPaths, b.Spec.Process.NoNewPrivileges = nil, nil, false
	for i := range b.Spec.Mounts {
		if m := &b.Spec.Mounts[i]; m.Type == "cgroup" || m.Type == "sysfs" {
			m.Options = []string{"rw"}
		}
	}
	b.Spec.Process.Env = append(b.Spec.Process.Env, "GODEBUG=inittrace=1", "GOMEMLIMIT=malformed")
	// The bundle's own filter stays in force.
	b.Spec.Linux.Seccomp = &specs.LinuxSeccomp{
		DefaultAction: specs.ActAllow, Syscalls: []specs.LinuxSyscall{{Names: []string{"symlink", "symlinkat"}, Action: specs.ActErrno}},
	}
	// The workload could point this at a launcher of its own.
	fixture.Check(t, os.Symlink("/home", filepath.Join(b.Rootfs, ".csbx")))
	kept := b.Volume("/kept")
	container := b.Start()
	container.AwaitOutput("ready")

	t.Run("limits", func(t *testing.T) {
		wantOutput(t, b.Exec(showLimits+`; /.csbx/run sh -c 'ulimit -n; ulimit -u; ulimit -t; ulimit -v'`),
			"1073741824 0 200000 100000 256 rbps=209715200 wbps=209715200 riops=5000 wiops=5000 1024 257 600 unlimited 256 65 30 4194304")
	})
	t.Run("root lifts nothing", func(t *testing.T) {
		const script = `for p in lift_cgroup lift_sysctl lift_rlimit init_memory disk_node; do /probes/$p | cut -d' ' -f3; done
			grep CapEff /proc/self/status; ln -s a /b || echo stacked; mv /.csbx /moved || echo fixed; /probes/mount; echo $?`
		wantOutput(t, b.Exec(script, "--cap", "CAP_SYS_ADMIN"), "30 30 1 13 1 CapEff: 00000000000004fb stacked fixed 159")
	})
	t.Run("exec is bound", func(t *testing.T) {
		if got := b.Call("exec", "--user", "1000", b.ID, "/probes/ptrace_asm"); got.Status != 159 {
			t.Error(got)
		}
		if got := b.Call("exec", b.ID, "absent"); !strings.Contains(got.Stderr, `exec: "absent": executable file not found in $PATH`) {
			t.Error(got)
		}
	})
	b.Output("echo new >/new; rm /etc/passwd; echo kept >/kept/file")

	b.Must("kill", b.ID, "TERM")
	if got := container.Wait(); got.Status != 7 || !strings.HasPrefix(got.Stderr, `csbx: "mount"`) {
		t.Errorf("want the trap's status and only the verdict, got %v", got)
	}
	if r := reportOf(t, b); !r.has("denied-syscall", "ptrace", "ptrace_asm") {
		t.Errorf("the exec's denied call is not in %+v", r)
	}
	_, newErr := os.Stat(filepath.Join(b.Rootfs, "new"))
	_, oldErr := os.Stat(filepath.Join(b.Rootfs, "etc/passwd"))
	if !errors.Is(newErr, fs.ErrNotExist) || oldErr != nil || fixture.ReadFile(t, filepath.Join(kept, "file")) != "kept\n" {
		t.Errorf("only the volume should have changed: %v, %v", newErr, oldErr)
	}
	if disks, _ := os.ReadDir(filepath.Join(fixture.DataDir(), "scratch")); len(disks) > 0 {
		t.Errorf("a scratch disk is left: %v", disks)
	}
}

func TestVerdicts(t *testing.T) {
	for _, tc := range []struct {
		program, setting string
		status           int
		cause, line      string
	}{
		{"/probes/ptrace_libc", "", 159, "denied-syscall", "denied system call ptrace; use the profile c-debug"},
		{"/probes/mem_malloc", "", 137, "oom", "was killed at the memory limit"},
		{"sleep 86400", "limits.wall_clock = '3s'", 137, "wall-clock-limit", "was killed at the wall-clock limit"},
		{"/probes/ok_abort", "limits.pids = 16", 134, "crash", "crashed: SIGABRT (an abort) in probe_ok_abort, called from main; compile with -g"},
	} {
		args := strings.Fields(tc.program)
		name := filepath.Base(args[0])
		t.Run(name, func(t *testing.T) {
			b := confine(t, fixture.New(t, fixture.Busybox, args...), "c-run", small, tc.setting)
			got, r := b.Run(), reportOf(t, b)
			if got.Status != tc.status || r.ExitStatus != tc.status || r.Cause != tc.cause {
				t.Errorf("got %v\nand %+v", got, r)
			}
			if got.Stderr != "csbx: "+r.Verdict+"\n" || !strings.Contains(r.Verdict, tc.line) || !strings.HasPrefix(r.Verdict, `"`+name+`"`) {
				t.Errorf("got %q on stderr, and the verdict %q", got.Stderr, r.Verdict)
			}
		})
	}
}

// TestExportedList also shows a report for a container with no profile.
func TestExportedList(t *testing.T) {
	b := fixture.New(t, fixture.Busybox, "/probes/ptrace_libc")
	b.Bind(probeDir(t), "/probes", "ro")
	b.Spec.Process.NoNewPrivileges, b.Spec.Process.User.UID = false, 1000
	fixture.Check(t, json.Unmarshal([]byte(b.Must("profile", "seccomp", "c-run")), &b.Spec.Linux.Seccomp))
	if got, r := b.Run(), reportOf(t, b); got.Status != 159 || got.Stderr != "" || len(r.Events) != 1 || !r.has("denied-syscall", "ptrace", "ptrace_libc") {
		t.Errorf("%v\n%+v", got, r)
	}
}

// TestPodEventsStayWithTheirContainer has the process reaped at once, so that
// only its lineage says whose it was.
func TestPodEventsStayWithTheirContainer(t *testing.T) {
	pod := confine(t, fixture.Idle(t), "c-build", small).AsPod(128)
	pod.Start()
	member := confine(t, fixture.Shell(t, "/probes/mount; /probes/mem_malloc; (/probes/bpf; true); true"), "c-build", small).InPod(pod)
	got, r := member.Run(), reportOf(t, member)
	if got.Status != 0 || !r.has("denied-syscall", "mount", "mount") || !r.has("oom", "", "mem_malloc") || !r.has("denied-syscall", "bpf", "bpf") {
		t.Errorf("%v\n%+v", got, r)
	}
	if r := reportOf(t, pod); r.Outcome != "running" || len(r.Events) > 0 {
		t.Errorf("the sandbox's report is %+v", r)
	}
}

func TestMissingCommandFailsCreate(t *testing.T) {
	b := confine(t, fixture.New(t, fixture.Busybox, "absent"), "c-run", small)
	b.Save()
	if d, got := b.TryDetach("create", b.ID); d != nil || !strings.Contains(got.Stderr, `exec: "absent": executable file not found in $PATH`) {
		t.Error(got)
	}
}

func TestRefusals(t *testing.T) {
	for want, change := range map[string]func(*fixture.Bundle){
		`the nearest built-in one is "c-build"`: func(b *fixture.Bundle) { confine(t, b, "cbuild") },
		`test.toml:2:18: unknown system call`:   func(b *fixture.Bundle) { confine(t, b, "c-run", `syscalls.deny = ["mkdri"]`) },
		"c-debug would widen": func(b *fixture.Bundle) {
			confine(t, b, "c-build").Spec.Annotations = map[string]string{"io.csbx.profile": "c-debug"}
		},
	} {
		b := fixture.Shell(t, "echo ran")
		change(b)
		if got := b.Run(); got.Status == 0 || got.Stdout != "" || !strings.Contains(got.Stderr, want) || strings.Count(got.Stderr, "\n") != 1 {
			t.Errorf("want %q, got %v", want, got)
		}
	}
}

func TestDo(t *testing.T) {
	b := fixture.Idle(t)
	out := t.TempDir()
	fixture.WriteFile(t, filepath.Join(b.Dir, "x.c"), `int puts(const char *); int main(void) { return puts("built") < 0; }`, 0o644)
	b.Env = append(b.Env, "SECRET=1", "SUDO_UID=")
	const script = `cc -o x x.c && /.csbx/run ./x && cp x /out && rm x.c
		echo "$GIVEN$SECRET" /etc/*; ls -d /home /root /var; touch /usr/new || echo read-only; exit 3`
	got := b.Call("do", "--name", b.ID, "-v", out+":/out", "-e", "GIVEN=a,b", "--", "sh", "-c", script)
	wantOutput(t, got, "built a,b /etc/alternatives /etc/group /etc/hosts /etc/ld.so.cache /etc/passwd read-only")
	if r := reportOf(t, b); got.Status != 3 || r.Profile != "c-build" || len(r.Events) > 0 {
		t.Errorf("%v\n%+v", got, r)
	}
	for path, want := range map[string]bool{b.Dir + "/x.c": true, b.Dir + "/x": false, out + "/x": true} {
		if _, err := os.Stat(path); (err == nil) != want {
			t.Errorf("%s: %v", path, err)
		}
	}
}
