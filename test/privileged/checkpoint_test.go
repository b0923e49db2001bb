package privileged

import (
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestACloneHasItsModulesAndItsAddedMemory(t *testing.T) {
	b := newJob(t, fixture.Busybox, "sleep", "86400")
	b.Spec.Linux.Resources.Memory = &specs.LinuxMemory{Limit: new(int64(100 << 20))}
	b.Spec.Mounts = append(b.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/big", Options: []string{"size=1g"}})
	b.Start()
	size := "20m"
	if fixture.OnFirecracker() {
		b.Must("update", "--memory", "250m", b.ID)
		*b.Spec.Linux.Resources.Memory.Limit, size = 250<<20, "180m"
	}
	expectOutput(t, b, "head -c "+size+" /dev/zero >/big/file; echo last >>/big/file", "")
	image, twin := b.Checkpoint(), b.Twin()
	// The release that restores it has no modules at all.
	fixture.WriteFile(t, twin.Dir+"/initramfs.cpio", "of a later release", 0o644)
	fixture.WriteFile(t, twin.Dir+"/config.toml", "initramfs = '"+twin.Dir+"/initramfs.cpio'", 0o644)
	twin.Flags = []string{"--config", twin.Dir + "/config.toml"}
	twin.Restore(image)
	expectOutput(t, twin, "tail -c 5 /big/file; grep -cw ^dummy /proc/modules || ip link add d0 type dummy; grep -cw ^dummy /proc/modules", "last\n0\n1")
	if fixture.OnFirecracker() {
		twin.Must("update", "--memory", "500m", twin.ID)
		expectOutput(t, twin, "head -c 200m /dev/zero >/big/more", "")
	}
}

func TestAFileSystemInAVolumeCannotBeSaved(t *testing.T) {
	b := withStore(t, t.TempDir(), "exec sleep 86400")
	b.Start()
	if got := b.Call("checkpoint", "--image-path", t.TempDir(), b.ID); got.Status != 1 || !strings.Contains(got.Stderr, store+" is a file system in a volume") {
		t.Errorf("got %v", got)
	}
	expectOutput(t, b, "echo written >file; sync; cat file", "written")
}
