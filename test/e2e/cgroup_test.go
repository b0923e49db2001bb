package e2e

import (
	"testing"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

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
