package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// hostFile reads a file of a process's cgroup on the host.
func hostFile(t *testing.T, pid int, v2File, v1File string) string {
	t.Helper()
	paths, err := cgroups.ParseCgroupFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	fixture.Check(t, err)
	path := filepath.Join("/sys/fs/cgroup", paths[""], v2File)
	if controller, _, _ := strings.Cut(v1File, "."); !cgroups.IsCgroup2UnifiedMode() {
		path = filepath.Join("/sys/fs/cgroup", controller, paths[controller], v1File)
	}
	return fixture.ReadFile(t, path)
}

func hostLimit(t *testing.T, pid int, v2File, v1File string) string {
	t.Helper()
	return strings.Fields(hostFile(t, pid, v2File, v1File))[0]
}

func updateUnified(b *fixture.Bundle, files string) fixture.Result {
	b.Stdin = strings.NewReader(`{"unified":{` + files + `}}`)
	defer func() { b.Stdin = nil }()
	return b.Call("update", "--resources", "-", b.ID)
}

func number(t *testing.T, text string) int64 {
	t.Helper()
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	fixture.Check(t, err)
	return n
}

const (
	// printMemoryMiB leaves out the guest's reserve.
	printMemoryMiB = `awk '/^MemTotal/ { kib += $2 } /^Hugetlb/ { kib -= $2 } END { print int(kib / 1024) }' /proc/meminfo`
	printLimits    = `cd /sys/fs/cgroup; cat memory.max memory.swap.max cpu.max cpu.weight pids.max | xargs`
)

func TestUnifiedKeysWorkAsTheClassicOnes(t *testing.T) {
	b := fixture.Idle(t)
	b.Spec.Linux.Resources.Unified = map[string]string{"memory.max": "lots"}
	expectRefusal(t, b.Run(), `malformed memory.max "lots"`)
	b.Spec.Linux.Resources.Unified = map[string]string{
		"memory.max": "64M", "memory.swap.max": "0", "cpu.max": "50000 100000", "cpu.weight": "100", "pids.max": "40",
	}
	pid := b.Start().PID
	expectLimits := func(guest, hostQuota string) {
		t.Helper()
		expect(t, b.Exec(printLimits), fixture.Result{Stdout: guest + "\n"})
		fixture.Expect(t, "the host's quota", hostLimit(t, pid, "cpu.max", "cpu.cfs_quota_us"), hostQuota)
	}
	expectLimits("67108864 0 50000 100000 100 40", "150000")
	if guest, host := number(t, b.Output(printMemoryMiB)), number(t, hostLimit(t, pid, "memory.max", "memory.limit_in_bytes"))>>20; guest > 1024 || host > 1536 {
		t.Errorf("the VM has %d MiB, and its cgroup on the host %d", guest, host)
	}

	b.Must("update", "--memory", "80m", "--memory-swap", "81m", "--cpu-quota", "90000", "--pids-limit", "50", b.ID)
	expectLimits("83886080 1048576 90000 100000 100 50", "190000")
	expect(t, updateUnified(b, `"memory.max":"96M","cpu.max":"80000","cpu.weight":"10000","pids.max":"max"`), fixture.Result{})
	expectRefusal(t, updateUnified(b, `"cpu.max":"half"`), "malformed cpu.max")
	expectLimits("100663296 1048576 80000 100000 10000 max", "180000")
	if got := hostLimit(t, pid, "cpu.weight", "cpu.shares"); got != "10000" && got != "262144" {
		t.Errorf("on the host, its weight is %s", got)
	}

	t.Run("io.max", func(t *testing.T) {
		disks, _ := filepath.Glob("/sys/block/*/dev")
		if len(disks) == 0 {
			t.Skip("this host shows no disk")
		}
		disk := strings.TrimSpace(fixture.ReadFile(t, disks[0]))
		expect(t, updateUnified(b.In(t), `"io.max":"`+disk+` rbps=1073741824 wiops=max"`), fixture.Result{})
		got := strings.TrimSpace(hostFile(t, pid, "io.max", "blkio.throttle.read_bps_device"))
		if got != disk+" 1073741824" && got != disk+" rbps=1073741824 wbps=max riops=max wiops=max" {
			t.Errorf("the host has %q", got)
		}
	})
}

func TestAUnifiedLimitCanExceedTheDefaultMemory(t *testing.T) {
	var host unix.Sysinfo_t
	fixture.Check(t, unix.Sysinfo(&host))
	limit, wantMiB := "4G", int64(4096)
	if memory := host.Totalram * uint64(host.Unit); memory < 4<<30 {
		t.Skip("this host has too little memory for a VM of 3 GiB")
	} else if memory < 7<<30 {
		limit, wantMiB = "2500M", 2500
	}
	b := fixture.Shell(t, printMemoryMiB)
	b.Flags = []string{"--warm-start=false"}
	b.Spec.Linux.Resources.Unified = map[string]string{"memory.max": limit}
	if result := b.Run(); result.Status != 0 || number(t, result.Stdout) < wantMiB {
		t.Errorf("the VM's MiB: %v", result)
	}
}

// expectCPUs compares what the first process and a new one may run on.
func expectCPUs(t *testing.T, b *fixture.Bundle, count int, list string) {
	t.Helper()
	expect(t, b.Exec(`nproc; awk '/^Cpus_allowed_list/ { print $2 }' /proc/1/status; cat /sys/fs/cgroup/cpuset.cpus`),
		fixture.Result{Stdout: fmt.Sprintf("%d\n%s\n%[2]s\n", count, list)})
}

func needTwoCPUs(t *testing.T) {
	var own unix.CPUSet
	if fixture.Check(t, unix.SchedGetaffinity(0, &own)); !own.IsSet(0) || !own.IsSet(1) {
		t.Skip("this test needs the host's CPUs 0 and 1; the lab host has them with LAB_CPUS=2")
	}
}

func TestACpusetShowsInTheGuestAndFollowsUpdate(t *testing.T) {
	needTwoCPUs(t)
	b := fixture.Idle(t)
	b.Spec.Linux.Resources.CPU = &specs.LinuxCPU{Cpus: "1"}
	pid := b.Start().PID
	expectBoth := func(count int, list string) {
		t.Helper()
		expectCPUs(t, b, count, list)
		fixture.Expect(t, "the host's cpuset", hostLimit(t, pid, "cpuset.cpus", "cpuset.cpus"), list)
	}
	expectBoth(1, "1")
	b.Must("update", b.ID, "--cpuset-cpus", "0-1")
	expectBoth(2, "0-1")
	expect(t, updateUnified(b, `"cpuset.cpus":"0"`), fixture.Result{})
	expectRefusal(t, b.Call("update", "--cpuset-cpus", "1023", b.ID), "cpuset")
	expectBoth(1, "0")
}

func TestAPodsMemberHasLimitsOfItsOwn(t *testing.T) {
	needTwoCPUs(t)
	pod := fixture.Idle(t).AsPod(64)
	pod.Start()
	b := fixture.Idle(t).InPod(pod)
	b.Spec.Process.OOMScoreAdj = new(900)
	b.Spec.Linux.Resources.Unified = map[string]string{"memory.max": "32M", "cpuset.cpus": "1"}
	member := b.Start()
	expectCPUs(t, b, 1, "1")
	expect(t, updateUnified(b, `"memory.max":"1G","cpuset.cpus":"0,1"`), fixture.Result{})
	expectCPUs(t, b, 2, "0-1")
	if limit, guest := memoryLimitMiB(t, b), number(t, b.Output(printMemoryMiB)); limit != 1024 || guest < 1024 {
		t.Errorf("its limit is %d MiB, in a guest with %d", limit, guest)
	}
	fixture.Expect(t, "its stand-in's oom_score_adj", fixture.ReadFile(t, fmt.Sprintf("/proc/%d/oom_score_adj", member.PID)), "900\n")
}

func TestHelpersTakeTheContainersScoreAndNotTheCallersAffinity(t *testing.T) {
	var all, one unix.CPUSet
	fixture.Check(t, unix.SchedGetaffinity(0, &all))
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	b := fixture.Idle(t)
	b.Spec.Process.OOMScoreAdj = new(500)
	// The runtime inherits the affinity of the thread that starts it.
	runtime.LockOSThread()
	fixture.Check(t, unix.SchedSetaffinity(0, &one))
	b.Start()
	b.Detach("exec", "--detach", b.ID, "sleep", "86400")
	fixture.Check(t, unix.SchedSetaffinity(0, &all))
	runtime.UnlockOSThread()

	pids := b.HostPIDs()
	if len(pids) < 4 {
		t.Fatalf("a monitor, a file server, a VMM and a stand-in cannot be %v", pids)
	}
	for _, pid := range pids {
		name := fixture.ReadFile(t, fmt.Sprintf("/proc/%d/cmdline", pid))
		fixture.Expect(t, "the oom_score_adj of "+name, fixture.ReadFile(t, fmt.Sprintf("/proc/%d/oom_score_adj", pid)), "500\n")
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		fixture.Check(t, err)
		for _, thread := range threads {
			var cpus unix.CPUSet
			if unix.SchedGetaffinity(int(number(t, thread.Name())), &cpus) == nil && cpus.Count() < all.Count() {
				t.Errorf("a thread of %.40q is held to %d of %d CPUs", name, cpus.Count(), all.Count())
			}
		}
	}
	if cpus := number(t, b.Output("nproc")); int(cpus) < min(all.Count(), 32) {
		t.Errorf("the guest has %d of %d CPUs", cpus, all.Count())
	}
}

func TestAProfileBoundsUnifiedKeys(t *testing.T) {
	b := fixture.Idle(t)
	b.Flags = []string{"--profile", "c-build"}
	b.Spec.Linux.Resources.Unified = map[string]string{"memory.max": "4G", "memory.swap.max": "max", "cpu.max": "max", "pids.max": "50"}
	b.Start()
	expect(t, b.Exec(printLimits), fixture.Result{Stdout: "1073741824 0 200000 100000 100 50\n"})
	expect(t, updateUnified(b, `"memory.max":"64M","cpu.max":"90000"`), fixture.Result{})
	expectRefusal(t, updateUnified(b, `"pids.max":"max"`), "cannot loosen the pids limit")
	expect(t, b.Exec(printLimits), fixture.Result{Stdout: "67108864 0 90000 100000 100 50\n"})
}

// Docker 29 gives every container a time namespace, with no offsets.
func TestATimeNamespace(t *testing.T) {
	const days = 24 * 60 * 60
	const script = `echo $(readlink /proc/self/ns/time) $(( $(cut -d. -f1 /proc/uptime) / 86400 )) $(cat /proc/self/timens_offsets)`
	// The kernel gives its first time namespace this number.
	const initial = "time:[4026531834]"
	offsets := map[string]specs.LinuxTimeOffset{"monotonic": {Secs: 5}, "boottime": {Secs: 10 * days, Nanosecs: 7}}
	for name, c := range map[string]struct {
		flags   []string
		offsets map[string]specs.LinuxTimeOffset
		want    string
	}{
		"as Docker sends it":    {want: "0 monotonic 0 0 boottime 0 0\n"},
		"offsets and a profile": {flags: []string{"--profile", "c-build"}, offsets: offsets, want: "10 monotonic 5 0 boottime 864000 7\n"},
	} {
		t.Run(name, func(t *testing.T) {
			b := fixture.Shell(t, script+"; exec sleep 86400")
			b.Flags, b.Spec.Linux.TimeOffsets = c.flags, c.offsets
			b.Join(specs.TimeNamespace, "")
			first := b.Start()
			first.AwaitOutput("\n")
			got := fixture.ReadFile(t, first.StdoutPath)
			if namespace, rest, _ := strings.Cut(got, " "); namespace == initial || rest != c.want {
				t.Errorf("got %q, want a new namespace and %q", got, c.want)
			}
			expect(t, b.Exec(script), fixture.Result{Stdout: got})
		})
	}
}

func TestACgroupThatWasThereBefore(t *testing.T) {
	b := fixture.Idle(t)
	path := "/" + b.ID + "-parent"
	parent, err := manager.New(&cgroups.Cgroup{Path: path, Resources: &cgroups.Resources{}})
	fixture.Check(t, err)
	fixture.Check(t, parent.Apply(-1))
	defer func() {
		b.Must("delete", b.ID, "--force")
		fixture.Check(t, parent.Destroy())
	}()

	b.Spec.Linux.CgroupsPath = path
	fixture.Check(t, parent.Freeze(cgroups.Frozen))
	expectRefusal(t, b.Run(), "frozen")
	fixture.Check(t, parent.Freeze(cgroups.Thawed))

	// As a kubelet makes a pod's, with no room for the helpers' extra CPU.
	fixture.Check(t, parent.Set(&cgroups.Resources{CpuQuota: 100000, CpuPeriod: 100000, SkipDevices: true}))
	b.Spec.Linux.CgroupsPath = path + "/job"
	b.Spec.Linux.Resources.CPU = &specs.LinuxCPU{Quota: new(int64(100000)), Shares: new(uint64(100))}
	b.Start()

	other := fixture.Idle(t)
	other.Spec.Linux.CgroupsPath = b.Spec.Linux.CgroupsPath
	expectRefusal(t, other.Run(), "cgroup is not empty")
	for _, idle := range []string{"1", "0"} {
		b.Must("update", "--cpu-idle", idle, b.ID)
		expect(t, b.Exec("cd /sys/fs/cgroup; cat cpu.max cpu.idle"), fixture.Result{Stdout: "100000 100000\n" + idle + "\n"})
	}
}
