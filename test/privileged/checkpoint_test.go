package privileged

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestACloneHasItsModulesAndItsAddedMemory(t *testing.T) {
	b := newJob(t, fixture.Busybox, "sleep", "86400").WithMemory(100)
	b.Spec.Mounts = append(b.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/big", Options: []string{"size=1g"}})
	b.Start()
	b.Must("update", "--memory", "1g", b.ID)
	*b.Spec.Linux.Resources.Memory.Limit = 1 << 30
	expectOutput(t, b, "head -c 20m /dev/zero >/big/file; echo last >>/big/file", "")
	image, twin := b.Checkpoint(), b.Twin()
	// The release that restores it has no modules at all.
	fixture.WriteFile(t, twin.Dir+"/initramfs.cpio", "of a later release", 0o644)
	twin.Configure("initramfs = '" + twin.Dir + "/initramfs.cpio'")
	twin.Restore(image)
	expectOutput(t, twin, "tail -c 5 /big/file; grep -cw ^dummy /proc/modules || ip link add d0 type dummy; grep -cw ^dummy /proc/modules", "last\n0\n1")
	twin.Must("update", "--memory", "2g", twin.ID)
	expectOutput(t, twin, `awk '/^MemFree/ { print ($2 > 2000000) }' /proc/meminfo`, "1")
}

func TestAFileSystemInAVolumeCannotBeSaved(t *testing.T) {
	b := withStore(t, t.TempDir(), "exec sleep 86400")
	b.Start()
	fixture.ExpectFailure(t, b.Call("checkpoint", "--image-path", t.TempDir(), b.ID), 1, store+" is a file system in a volume")
	expectOutput(t, b, "echo written >file; sync; cat file", "written")
}
