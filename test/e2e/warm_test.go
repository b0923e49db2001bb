package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// clone runs a container on the templates in data, and returns what it knows
// of randomness, and how its guest came to be.
func clone(t *testing.T, data string, flags ...string) (random, log string) {
	b := fixture.Shell(t, `date +%s; cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | md5sum`)
	b.Spec.Linux.Resources.Memory = &specs.LinuxMemory{Limit: new(int64(64 << 20))}
	b.Env, b.Flags = []string{"CSBX_DATA_DIR=" + data}, append(flags, "--debug", "--log", b.Dir+"/log")
	before := time.Now().Unix()
	result := b.Run()
	now, random, _ := strings.Cut(result.Stdout, "\n")
	if seconds, _ := strconv.ParseInt(now, 10, 64); result.Status != 0 || seconds < before-1 || seconds > time.Now().Unix()+1 {
		t.Errorf("a run that began at %d gave %v", before, result)
	}
	return random, fixture.ReadFile(t, b.Dir+"/log")
}

func TestWarmStart(t *testing.T) {
	const booted, restored = "guest booted", "guest restored"
	data := t.TempDir()
	var randoms, logs [2]string
	var runs sync.WaitGroup
	for i := range randoms {
		runs.Go(func() { randoms[i], logs[i] = clone(t, data) })
	}
	runs.Wait()
	if both := logs[0] + logs[1]; strings.Count(both, booted) != 1 || strings.Count(both, restored) != 2 {
		t.Fatalf("two first starts should share one boot:\n%s", both)
	}
	for line := range strings.Lines(randoms[0]) {
		if strings.Contains(randoms[1], line) {
			t.Errorf("two clones share %q", line)
		}
	}
	states, err := filepath.Glob(data + "/templates/*/state")
	if err != nil || len(states) != 1 {
		t.Fatalf("the templates are %v: %v", states, err)
	}

	t.Run("a damaged template is made anew", func(t *testing.T) {
		fixture.Check(t, os.Truncate(filepath.Join(filepath.Dir(states[0]), "memory"), 4096))
		if _, log := clone(t, data); !strings.Contains(log, booted) {
			t.Error(log)
		}
	})
	t.Run("a store that cannot be used means a cold boot", func(t *testing.T) {
		data := t.TempDir()
		fixture.WriteFile(t, data+"/templates", "not a folder", 0o644)
		if _, log := clone(t, data); !strings.Contains(log, "afresh") || strings.Contains(log, restored) {
			t.Error(log)
		}
	})
}

func TestFreedMemoryGoesBackToTheHost(t *testing.T) {
	const usedMiB = 192
	b := fixture.Idle(t)
	b.Spec.Mounts = append(b.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/m", Options: []string{"size=256m"}})
	b.Start()
	pids := b.HostPIDs()
	residentMiB := func() (total int) {
		for _, pid := range pids {
			pages, _ := strconv.Atoi(strings.Fields(fixture.ReadFile(t, fmt.Sprintf("/proc/%d/statm", pid)))[1])
			total += pages * os.Getpagesize() >> 20
		}
		return total
	}
	b.Output(fmt.Sprintf("dd if=/dev/zero of=/m/f bs=1M count=%d", usedMiB))
	full := residentMiB()
	b.Output("rm /m/f")
	fixture.Eventually(t, "half of the freed memory is back", func() bool { return residentMiB() < full-usedMiB/2 })
}

func TestTheGuestCanStopItsTick(t *testing.T) {
	// A guest with a periodic tick costs the host CPU time while it is idle.
	b := fixture.Shell(t, `awk '/hres_active/ {print $3}' /proc/timer_list | sort -u`)
	b.Spec.Linux.MaskedPaths = nil
	expect(t, b.Run(), fixture.Result{Stdout: "1\n"})
}

func TestAnEmulatedKernelAvoidsCmpxchg16b(t *testing.T) {
	if fixture.OnFirecracker() && !fixture.InLab() {
		t.Skip("only emulation gets that instruction wrong")
	}
	// With it, a clone's kernel now and then dies of a double fault.
	expect(t, fixture.Shell(t, `grep -ow -m 1 -e cx8 -e cx16 /proc/cpuinfo`).Run(), fixture.Result{Stdout: "cx8\n"})
}

func TestOnlyTheUsualDeviceRulesGetAFilterMadeAhead(t *testing.T) {
	none := specs.LinuxDeviceCgroup{Access: "rwm"}
	fuse := specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(10)), Minor: new(int64(229)), Access: "rwm"}
	for want, rules := range map[string][]specs.LinuxDeviceCgroup{"refused\n": {none}, "opened\n": {none, fuse}} {
		b := fixture.Shell(t, `mknod /dev/f c 10 229; if (: </dev/f) 2>/dev/null; then echo opened; else echo refused; fi`)
		b.Spec.Linux.Resources.Devices = rules
		expect(t, b.Run(), fixture.Result{Stdout: want})
	}
}

func TestAProgramHasTheUsualTimerSlack(t *testing.T) {
	b := fixture.Idle(t)
	b.Grant("CAP_SYS_NICE")
	b.Start()
	for range 5 { // An exec has that of whichever of the agent's threads starts it.
		expect(t, b.Exec("cat /proc/1/timerslack_ns /proc/self/timerslack_ns"), fixture.Result{Stdout: "50000\n50000\n"})
	}
}

// The first process of the usual container comes from the template. One with a time
// namespace is started by libcontainer alone.
func TestAFirstProcessFromTheTemplateIsLikeAnyOther(t *testing.T) {
	const look = `echo $$ $PPID; umask; env | sort; ulimit -a; ls /proc/1/fd /sys/class/net; ip -o address
		cut -d ' ' -f 4-6 /proc/1/stat; cut -d ' ' -f 2-4 /proc/1/mounts; cat /proc/1/oom_score_adj /proc/1/cgroup /sys/fs/cgroup/cgroup.procs >/dev/shm/f
		head -n 3 /dev/shm/f; grep -E '^(Cap|Sig[BIC]|NoNew|Seccomp|[UG]id|Cpus_allowed)' /proc/1/status; true`
	var sights []fixture.Result
	for _, extra := range [][]specs.LinuxNamespace{nil, {{Type: specs.TimeNamespace}}} {
		b := fixture.Shell(t, look)
		b.Spec.Process.OOMScoreAdj = new(300)
		b.Spec.Linux.Namespaces = append(b.Spec.Linux.Namespaces, extra...)
		sights = append(sights, b.Run())
	}
	expect(t, sights[0], sights[1])
	if !strings.Contains(sights[0].Stdout, "\n300\n0::/\n1\n") {
		t.Errorf("the first process sees %v", sights[0])
	}
}

func TestTheUsualContainersFirstProcessIsOlderThanItsStart(t *testing.T) {
	data := t.TempDir()
	var ticks [2]string
	for i := range ticks {
		// The field is the time from the guest's boot to the start of the process.
		b := fixture.Shell(t, `cut -d ' ' -f 22 /proc/1/stat`)
		b.Env = []string{"CSBX_DATA_DIR=" + data}
		ticks[i] = b.Run().Stdout
	}
	if ticks[0] == "" || ticks[0] != ticks[1] {
		t.Errorf("in two clones of a template it was started at %q", ticks)
	}
}

func TestClonesOfATemplateHaveScratchDisksOfTheirOwn(t *testing.T) {
	data := t.TempDir()
	for range 2 {
		b := underAProfile(t, fixture.Shell(t, `test ! -e /left; head -c 1m /dev/urandom >/left; sync; dd if=/left iflag=direct bs=1M status=none | cmp - /left`))
		b.Spec.Process.Args = slices.Insert(b.Spec.Process.Args, 1, "-e")
		b.Env = []string{"CSBX_DATA_DIR=" + data}
		expect(t, b.Run(), fixture.Result{})
	}
	if disks, err := filepath.Glob(data + "/templates/*/disk"); err != nil || len(disks) != 1 {
		t.Errorf("the templates have the disks %q: %v", disks, err)
	}
}

func TestOnlyTheVMMMayHaveHugePages(t *testing.T) {
	b := fixture.Idle(t)
	b.Start()
	var allowed []int
	for _, pid := range b.HostPIDs() {
		if strings.Contains(fixture.ReadFile(t, fmt.Sprintf("/proc/%d/status", pid)), "THP_enabled:\t1") {
			allowed = append(allowed, pid)
		}
	}
	if len(allowed) != 1 || allowed[0] == b.State().Pid {
		t.Errorf("of %v, these may: %v", b.HostPIDs(), allowed)
	}
}

func TestLaterClonesGetTheListOfWrittenPages(t *testing.T) {
	if !fixture.OnFirecracker() {
		t.Skip("QEMU's clones each have a copy of all pages")
	}
	data := t.TempDir()
	clone(t, data)
	lists, err := filepath.Glob(data + "/templates/*/written")
	if err != nil || len(lists) != 1 || fixture.ReadFile(t, lists[0]) == "" {
		t.Fatalf("the lists are %q: %v", lists, err)
	}
	if _, log := clone(t, data); strings.Contains(log, "template's pages") {
		t.Error(log)
	}
}
