// Package memlimit limits all containers together to the memory that the guest
// can spare, so that one with no limit of its own starves neither agent nor relay.
package memlimit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/modules"
)

const (
	// Cgroup holds the cgroup of every container, and nothing else.
	Cgroup = cgroup.Root + "/csbx"
	// reserve is the free memory that is left to the kernel, the agent and the relay.
	reserve = 24 << 20
	// mapShare is the part of added memory that the kernel takes to keep track of it.
	mapShare = 64
)

// Limit is the limit of [Cgroup].
type Limit struct {
	// bootTotal and bootSpare are the guest's memory and the limit, before any was added.
	bootTotal, bootSpare int64
	raising              sync.Mutex
}

// New makes the cgroup, with every controller.
func New() (*Limit, error) {
	all := cgroup.Root.Controllers()
	if err := errors.Join(cgroup.Root.Enable(all), Cgroup.Make(), Cgroup.Enable(all)); err != nil {
		return nil, err
	}
	total, free := memory()
	spare := free + freeOnCPULists() - reserve
	return &Limit{bootTotal: total, bootSpare: spare}, set(spare)
}

// freeOnCPULists returns the memory that the CPUs keep at hand, which the kernel
// does not count as free. After a boot that is many MiB, and never the same.
func freeOnCPULists() (size int64) {
	zones, _ := os.ReadFile("/proc/zoneinfo") // Without it the limit is only lower.
	for line := range strings.Lines(string(zones)) {
		if count, ok := strings.CutPrefix(strings.TrimSpace(line), "count:"); ok {
			pages, _ := strconv.ParseInt(strings.TrimSpace(count), 10, 64)
			size += pages * int64(os.Getpagesize())
		}
	}
	return size
}

func memory() (total, free int64) {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // It fails only on a bad pointer.
	return int64(info.Totalram) * int64(info.Unit), int64(info.Freeram) * int64(info.Unit)
}

func set(limit int64) error { return Cgroup.Write("memory.max", strconv.FormatInt(limit, 10)) }

// Bytes returns the limit, or zero outside of a guest.
func Bytes() int64 { return Cgroup.Amount("memory.max") }

// Expect readies the kernel for more memory.
func Expect() error {
	if _, err := os.Stat("/sys/bus/virtio/drivers/virtio_mem"); err != nil {
		if err := modules.Load("virtio_mem"); err != nil {
			return err
		}
	}
	// Memory is never taken away, so the kernel may use it for anything.
	return os.WriteFile("/sys/devices/system/memory/auto_online_blocks", []byte("online_kernel"), 0)
}

// Raise waits until the guest has gained this much since it booted, and passes it on.
func (c *Limit) Raise(ctx context.Context, added int64) error {
	// The driver raises no event that a process could wait for.
	for total, _ := memory(); total < c.bootTotal+added-added/mapShare; total, _ = memory() {
		select {
		case <-ctx.Done():
			return fmt.Errorf("the guest took only %d of %d MiB", (total-c.bootTotal)>>20, added>>20)
		case <-time.After(10 * time.Millisecond):
		}
	}
	c.raising.Lock()
	defer c.raising.Unlock()
	return set(max(Bytes(), c.bootSpare+added-added/mapShare))
}
