package e2e

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// changing is a guest whose memory is changed in steps, and checked after each restore.
type changing struct {
	*fixture.Bundle
	t     *testing.T
	data  string
	steps int
	sums  string
}

// Some of what it sums is in tmpfs, and the rest was put in the guest's cache by its devices.
const sumAll = `wget -qO- http://203.0.113.1/; echo synced >/on-disk; sync; md5sum /dev/shm/* /data/* /on-disk`

func startChanging(t *testing.T, b *fixture.Bundle) *changing {
	c := &changing{Bundle: b, t: t, data: b.Volume("/data")}
	wire(t, b, "10.0.0.1")
	b.Start()
	c.change()
	return c
}

// change adds a file, and turns a part of each earlier one to zeros.
func (c *changing) change() {
	c.steps++
	c.t.Log("step", c.steps)
	fixture.WriteFile(c.t, fmt.Sprint(c.data, "/", c.steps), strings.Repeat(rand.Text(), 80_000), 0o644)
	c.sums = c.Output(fmt.Sprintf(`for file in $(find /dev/shm -type f); do dd if=/dev/zero of=$file bs=128k count=1 seek=%d conv=notrunc status=none; done
		cp /data/%[1]d /dev/shm; `, c.steps) + sumAll)
}

// vmm returns the VMM's directory in /proc.
func (c *changing) vmm() string {
	for _, pid := range c.HostPIDs() {
		if dir := fmt.Sprint("/proc/", pid); fixture.ReadFile(c.t, dir+"/comm") == "firecracker\n" {
			return dir
		}
	}
	c.t.Fatal("there is no VMM")
	return ""
}

func (c *changing) vmmMiB(key string) int {
	kib, err := strconv.Atoi(regexp.MustCompile(key + `:\s*(\d+)`).FindStringSubmatch(fixture.ReadFile(c.t, c.vmm()+"/status"))[1])
	fixture.Check(c.t, err)
	return kib >> 10
}

// balloon waits until the host has taken back some of what the guest writes and frees. The
// guest's CPUs may keep a 32nd of its free memory at hand, which is about 60 MiB.
func (c *changing) balloon() {
	before := c.vmmMiB("RssAnon")
	c.Output("dd if=/dev/zero of=/dev/null bs=160M count=1 status=none")
	fixture.Eventually(c.t, "the balloon takes pages", func() bool { return c.vmmMiB("RssAnon") < before+128 })
	c.t.Log("of 160 MiB that were freed, the VMM still has", c.vmmMiB("RssAnon")-before)
}

// swapOut does nothing but in the lab host, whose kernel is the tests' own.
func (c *changing) swapOut() {
	if !fixture.InLab() {
		return
	}
	group := "/sys/fs/cgroup" + strings.TrimSpace(strings.TrimPrefix(fixture.ReadFile(c.t, c.vmm()+"/cgroup"), "0::"))
	fixture.WriteFile(c.t, group+"/memory.swap.max", "max", 0o644)
	fixture.Eventually(c.t, "the guest's memory is swapped out", func() bool {
		// It fails with EAGAIN when there is no more, and Go would wait for ever to write again.
		fixture.ShellIn(c.t, group, "echo 256M >memory.reclaim || true")
		return c.vmmMiB("VmSwap") > c.vmmMiB("RssAnon")
	})
	c.t.Log(c.vmmMiB("VmSwap"), "MiB are swapped out")
}

// comeBack goes on in a clone.
func (c *changing) comeBack() {
	c.swapOut()
	image := c.Checkpoint()
	// About 150 MiB are the booted guest's.
	info, err := os.Stat(filepath.Join(image, fixture.CheckpointFile))
	fixture.Check(c.t, err)
	if c.t.Log("the checkpoint has", info.Size()>>20, "MiB"); info.Size() > 300<<20 {
		c.t.Error("that is more than the guest has touched")
	}
	rewire(c.t, c.Bundle, 0)
	c.Restore(image)
	fixture.Expect(c.t, fmt.Sprint("the sums after step ", c.steps), c.Output(sumAll), c.sums)
}

func TestACheckpointLeavesNoPageOut(t *testing.T) {
	if !fixture.OnFirecracker() {
		t.Skip("only Firecracker's checkpoints go by a log of the pages that were written")
	}
	if fixture.InLab() {
		swap := filepath.Join(t.TempDir(), "swap")
		fixture.ShellIn(t, "/", `fallocate -l 512M "$1"; chmod 600 "$1"; mkswap "$1"; swapon "$1"`, swap)
		defer fixture.OnHost(t, "swapoff", swap)
	}

	t.Run("of a warm start and of its clone", func(t *testing.T) {
		c := startChanging(t, fixture.Idle(t))
		// The snapshots go to a disk that is far smaller than the VM, and not that of the checkpoints.
		spools := filepath.Join(fixture.DataDir(), "scratch")
		fixture.ShellIn(t, t.TempDir(), `truncate -s 256M disk; mke2fs -q -t ext4 -m 0 -O ^has_journal disk; mkdir -p "$1"; mount -o loop disk "$1"`, spools)
		unmount := sync.OnceFunc(func() { fixture.Check(t, unix.Unmount(spools, unix.MNT_DETACH)) })
		defer unmount()
		c.balloon()
		c.swapOut()
		c.Checkpoint("--leave-running")

		c.change()
		// It has no name, which csbx would remove.
		filler, err := os.OpenFile(spools, os.O_WRONLY|unix.O_TMPFILE, 0o600)
		var disk unix.Statfs_t
		fixture.Check(t, errors.Join(err, unix.Statfs(spools, &disk)))
		fixture.Check(t, unix.Fallocate(int(filler.Fd()), 0, 0, int64(disk.Bavail)*disk.Bsize-256<<10))
		expectRefusal(t, c.Call("checkpoint", "--image-path", t.TempDir(), c.ID), "No space left on device")
		fixture.Check(t, filler.Close())

		c.change()
		expectRefusal(t, c.Call("checkpoint", "--image-path", fixture.Mount(t, t.TempDir(), "tmpfs", "size=4m"), c.ID), "no space left on device")
		c.comeBack()

		// From here on each snapshot grows into its checkpoint, and the next needs that.
		unmount()
		c.change()
		fixture.Check(t, os.RemoveAll(c.Checkpoint("--leave-running")))
		c.change()
		c.comeBack()
	})
	t.Run("of a booted guest that has a disk", func(t *testing.T) {
		b := underAProfile(fixture.Idle(t), "network.allow = ['203.0.113.1']")
		b.Flags = append(b.Flags, "--warm-start=false")
		startChanging(t, b).comeBack()
	})
}
