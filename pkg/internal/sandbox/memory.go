package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// makeRoom gives the guest the memory for a member beside the others. The member has any one
// of the limits, and zero is none. As on a host, limits may add up to more than there
// is. The caller holds the lock.
func (s *Sandbox) makeRoom(ctx context.Context, id string, limits ...int64) error {
	if s.Revision <= protocol.FirstRevision {
		return nil // Its guest has no reserve.
	}
	wanted, size := s.wantedMemory(id, limits), s.size()
	// The host's cgroup must have the room before the guest can touch it. What
	// the guest says or does has no part in that.
	if size.Grow(wanted); size != s.size() {
		s.Size = state.Size(size)
		if err := errors.Join(limitCgroup(s.cgroup()), s.Save()); err != nil {
			return err
		}
	}
	if _, err := call(ctx, s, protocol.ProvideMemory, wanted); err != nil {
		return fmt.Errorf("give the guest its memory: %w", err)
	}
	return nil
}

func (s *Sandbox) wantedMemory(id string, limits []int64) (wanted protocol.Memory) {
	members := map[string][]int64{id: limits}
	for _, other := range s.others(id) {
		// An update is saved as done only after it has let go of the sandbox's lock.
		members[other.ID] = []int64{memoryOf(other.Resources), memoryOf(*cmp.Or(other.WantedResources, &other.Resources))}
	}
	if s.Pod {
		delete(members, s.ID) // It only holds the namespaces.
	}
	unlimited := false
	for _, limits := range members {
		wanted.Least += slices.Max(limits)
		unlimited = unlimited || slices.Contains(limits, 0)
	}
	if unlimited {
		wanted.Most = wanted.Least + s.Size.UnlimitedMiB<<20
	}
	// Beyond the cap the host would end the whole pod. An ephemeral container has no
	// limit, and where only the pod has one, each container is given all of it.
	if limit := memoryOf(s.Resources); s.Pod && limit > 0 {
		most := max(limit, bundle.UsableUnder(parentLimit(s.Cgroup), s.OverheadMiB))
		wanted.Least, wanted.Most = min(wanted.Least, most), min(wanted.Most, most)
	}
	return wanted
}

// parentLimit returns the memory limit of the cgroup above, where a kubelet caps a pod.
func parentLimit(c state.Cgroup) int64 {
	for controller, file := range map[string]string{"": "memory.max", "memory": "memory.limit_in_bytes"} {
		if dir := c.Dirs[controller]; dir != "" {
			text, _ := os.ReadFile(filepath.Join(filepath.Dir(dir), file)) // The root has no such file.
			if limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
				return limit
			}
		}
	}
	return math.MaxInt64
}

// showCeiling gives a container with no limit one that is just above what it shares
// with the others, if that is well below its VM. Programs that size themselves by
// /proc/meminfo look at their cgroup too, and cannot see the one above it.
func showCeiling(guest *specs.LinuxResources, size bundle.Size) {
	memory := *cmp.Or(guest.Memory, &specs.LinuxMemory{})
	if (memory.Limit == nil || *memory.Limit == 0) && size.UnlimitedMiB > 0 && size.NeededMiB(size.UnlimitedMiB<<20) < size.TotalMiB/4*3 {
		memory.Limit, guest.Memory = new((size.UnlimitedMiB+1)<<20), &memory
	}
}

// memoryOf returns the memory limit, or zero for none. No VM is as large as the
// most that it returns, and sums of that cannot overflow.
func memoryOf(resources specs.LinuxResources) int64 {
	return min(max(bundle.MemoryLimit(resources), 0), 1<<50)
}
