package bundle

import (
	"reflect"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol"
)

var testCapacity = Capacity{DefaultMemory: 2 << 30, Memory: 16 << 30, CPUs: 8}

func limits(memory, quota int64, cpus string) specs.LinuxResources {
	return specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &memory}, CPU: &specs.LinuxCPU{Quota: &quota, Cpus: cpus}}
}

func TestSizeFor(t *testing.T) {
	for _, c := range []struct {
		resources specs.LinuxResources
		want      Size
	}{
		{specs.LinuxResources{}, Size{MemoryMiB: 2048, CPUs: 8}},
		{limits(-1, -1, ""), Size{MemoryMiB: 2048, CPUs: 8}},
		{limits(6<<20, 50000, ""), Size{MemoryMiB: 256, CPUs: 8}},
		{limits(128<<20, 0, "0,2-3"), Size{MemoryMiB: 256, CPUs: 8}},
		{limits(256<<20, 0, "0-63"), Size{MemoryMiB: 512, CPUs: 8}},
		{limits(1<<30, 0, ""), Size{MemoryMiB: 1536, CPUs: 8}},
		{limits(1<<62, 0, ""), Size{MemoryMiB: 24576, CPUs: 8}},
		{specs.LinuxResources{Unified: map[string]string{"memory.max": "4294967296", "cpuset.cpus": "1"}}, Size{MemoryMiB: 6144, CPUs: 8}},
	} {
		if got, err := SizeFor(c.resources, testCapacity); err != nil || got != c.want {
			t.Errorf("got %+v (%v), want %+v", got, err, c.want)
		}
	}
	if _, err := SizeFor(limits(0, 0, "x"), testCapacity); err == nil {
		t.Error("a malformed cpuset was taken")
	}
}

func TestAnUpdateMustFitTheVM(t *testing.T) {
	size := Size{MemoryMiB: 256, CPUs: 2}
	for want, resources := range map[string]specs.LinuxResources{
		"":             limits(128<<20, 200000, "4-5"),
		"memory limit": limits(200<<20, 0, ""),
		"quota":        limits(0, 200001, ""),
		"cpuset":       limits(0, 0, "0-2"),
	} {
		if err := size.Check(resources); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAVMGrowsIntoItsReserve(t *testing.T) {
	size := Size{MemoryMiB: 256, CPUs: 2}
	size.Reserve(4000)
	if size.Check(limits(3<<30, 0, "")) != nil || size.Check(limits(5<<30, 0, "")) == nil {
		t.Errorf("%+v does not judge a limit by its total", size)
	}
	for _, step := range []struct{ least, most, wantMiB int64 }{
		{0, UsableMiB(256), 256}, {128, 0, 256}, {200, 0, 1280}, {1, 0, 1280}, {1, 2000, 2304}, {1 << 30, 0, 4352},
	} {
		if size.Grow(protocol.Memory{Least: step.least << 20, Most: step.most << 20}); size.MemoryMiB != step.wantMiB {
			t.Errorf("%+v: it has %d MiB", step, size.MemoryMiB)
		}
	}
	if size.FillsHost = true; size.Check(limits(1<<62, 0, "")) != nil {
		t.Error("a limit beyond the host was refused")
	}
}

func TestAnUpdateIsJudgedByWhatItChanges(t *testing.T) {
	size, created := Size{MemoryMiB: 256, CPUs: 2}, limits(1<<40, 100000, "")
	if err := size.CheckUpdate(created, limits(1<<40, 200000, "")); err != nil {
		t.Errorf("a limit that it was created with was refused: %v", err)
	}
	if err := size.CheckUpdate(created, limits(1<<40, 300000, "")); err == nil || !strings.Contains(err.Error(), "quota") {
		t.Errorf("beside that limit, too large a quota gave %v", err)
	}
}

func TestLimitsAreSplitBetweenGuestAndHost(t *testing.T) {
	all := limits(128<<20, 50000, "3")
	all.Pids, all.BlockIO = &specs.LinuxPids{Limit: new(int64(5))}, &specs.LinuxBlockIO{Weight: new(uint16(10))}
	all.Unified = map[string]string{"io.max": "8:0 rbps=1", "memory.high": "1"}

	guest := GuestResources(all)
	if *guest.Memory.Limit != 128<<20 || *guest.Pids.Limit != 5 || *guest.CPU.Quota != 50000 || guest.CPU.Cpus != "" ||
		guest.BlockIO != nil || !reflect.DeepEqual(guest.Unified, map[string]string{"memory.high": "1"}) {
		t.Errorf("the guest gets %+v", guest)
	}
	host := HostResources(all, Size{MemoryMiB: 256, CPUs: 1}, 32)
	if *host.Memory.Limit != (256+2+32+helpersMiB)<<20 || *host.Memory.Swap != 2**host.Memory.Limit ||
		*host.Pids.Limit != hostPids || *host.CPU.Quota != 150000 || host.CPU.Cpus != "3" ||
		host.BlockIO != all.BlockIO || !reflect.DeepEqual(host.Unified, map[string]string{"io.max": "8:0 rbps=1"}) {
		t.Errorf("the host gets %+v", host)
	}
}

func TestMergeKeepsWhatIsAbsentOrZero(t *testing.T) {
	old := limits(100, 200, "1")
	if got := Merge(old, limits(0, 0, "")); !reflect.DeepEqual(got, old) {
		t.Errorf("zeros changed the limits to %+v", got)
	}
	if got := Merge(old, limits(300, 0, "2")); !reflect.DeepEqual(got, limits(300, 200, "2")) || *old.Memory.Limit != 100 {
		t.Errorf("got %+v from %+v", got, old)
	}
}

func TestExceeds(t *testing.T) {
	ceiling := limits(100, 50000, "")
	for want, resources := range map[string]specs.LinuxResources{
		"":                        limits(99, 50000, ""),
		"memory limit":            limits(-1, 50000, ""),
		"CPU quota":               Merge(ceiling, specs.LinuxResources{CPU: &specs.LinuxCPU{Period: new(uint64(50000))}}),
		"unified cgroup settings": Merge(ceiling, specs.LinuxResources{Unified: map[string]string{"pids.max": "max"}}),
	} {
		if got := Exceeds(resources, ceiling); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
