package memlimit

import (
	"strconv"
	"strings"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// cacheShare is the room for page cache beside what the containers have in use.
	// The host caches the same files, so more would gain little.
	cacheShare = 1 << 30
	leastMark  = cacheShare + 256<<20
	// markStep keeps small changes from moving the mark.
	markStep = 64 << 20
	// firstMark is for a guest that has yet to make its margin.
	firstMark = 256 << 20
	// slack lets a container meet its own limit before the one that all share.
	slack = 32 << 20

	// The margin lies between the mark and the end of the room. The kernel's sleeps
	// grow with the part by which the mark is passed, and are longest from about a sixth.
	// But it lets each thread allocate once before it sleeps, so every CPU needs its share.
	marginShare  = 4
	marginPerCPU = 128 << 20
)

// marks are a cgroup's memory.high and memory.max. Zero is none.
type marks struct{ high, max int64 }

// budget is all that the marks depend on. Amounts are in bytes.
type budget struct {
	wanted protocol.Memory
	// granted is the most that the limits have added up to.
	granted int64
	// room is what the containers can have now, and reserve what can be added to that.
	room, reserve int64
	// inUse is what they have, less the cache that they could do without.
	inUse int64
	cpus  int
}

func (b budget) ceiling() int64 {
	switch {
	case b.wanted.Most > 0:
		return min(b.wanted.Most, b.room+b.reserve)
	case b.granted > 0:
		// The room may be more than the host allows, and a container that has ended leaves its page cache.
		return min(b.granted+slack, b.room)
	}
	return b.room
}

// want changes what is wanted, and takes nothing away that a container may still count on.
func (b *budget) want(wanted protocol.Memory) {
	var left int64
	if b.wanted.Most > 0 && wanted.Most == 0 {
		left = b.inUse // One with no limit may have filled a shared tmpfs.
	}
	b.wanted, b.granted = wanted, max(b.granted, wanted.Least+left)
}

// goal is where the mark belongs.
func (b budget) goal() int64 { return max(leastMark, (b.inUse/markStep+1)*markStep+cacheShare) }

func (b budget) margin() int64 { return max(b.goal()/marginShare, marginPerCPU*int64(b.cpus)) }

// isShort tells whether to take from the reserve. Until the containers have pressed
// against the mark, only their limits count: memory costs the host a 64th even unused.
func (b budget) isShort(pressed bool) bool {
	needed := b.wanted.Least
	if pressed && b.wanted.Most > 0 {
		needed = max(needed, min(b.goal()+b.margin(), b.ceiling()))
	}
	return b.reserve > 0 && b.room < needed
}

func (b budget) marks() marks {
	switch ceiling := b.ceiling(); {
	case b.room < ceiling:
		return marks{high: min(b.goal(), max(b.room-b.margin(), min(firstMark, b.room/2))), max: b.room}
	case b.wanted.Most > 0 && b.goal() < ceiling:
		return marks{high: b.goal(), max: ceiling}
	default:
		// There is nothing to wait for, so a job that wants more is killed at once.
		return marks{max: ceiling}
	}
}

// idleCache returns the memory that a cgroup can drop and no process has mapped,
// from the text of its memory.stat.
func idleCache(stat string) int64 {
	sizes := map[string]int64{}
	for line := range strings.Lines(stat) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		sizes[name], _ = strconv.ParseInt(value, 10, 64)
	}
	// Mapped files include those of tmpfs, which the lists of files do not.
	mapped := max(0, sizes["file_mapped"]-sizes["shmem"])
	return max(0, sizes["active_file"]+sizes["inactive_file"]-mapped) + sizes["slab_reclaimable"]
}
