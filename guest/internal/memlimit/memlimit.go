// Package memlimit gives all containers together the memory that the guest can spare,
// so that they starve neither agent nor relay, and adds to it from the VM's reserve.
//
// The cgroup's memory.max is never more than is there. For containers with no limit,
// memory.high lies well below it. At that mark the kernel drops their page cache, and if
// that is not enough, puts those that allocate to sleep until the agent has moved it.
package memlimit

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// Cgroup holds the cgroup of every container, and nothing else.
	Cgroup = cgroup.Root + "/csbx"
	// systemShare is the free memory that is left to the kernel, the agent and the relay.
	systemShare = 24 << 20

	// recheckInterval is how soon the mark follows containers that have freed memory.
	recheckInterval = time.Second
	// quietTime spares the agent most of the events of a job that streams through files.
	quietTime = 100 * time.Millisecond
)

var ceiling atomic.Int64

// Bytes returns the most that the containers can get, or zero outside of a guest.
func Bytes() int64 { return ceiling.Load() }

// Limit is the limit of [Cgroup].
type Limit struct {
	// bootRoom is what the guest could spare when its reserve had bootPages.
	bootRoom, bootPages int64
	events              *os.File
	watching            sync.Once

	mu     sync.Mutex // Guards the fields below.
	budget budget
	// set is what the cgroup has.
	set marks
}

// New makes the cgroup, with every controller.
func New() (l *Limit, err error) {
	all := cgroup.Root.Controllers()
	if err := errors.Join(cgroup.Root.Enable(all), Cgroup.Make(), Cgroup.Enable(all)); err != nil {
		return nil, err
	}
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // It fails only on a bad pointer.
	total, free := int64(info.Totalram)*int64(info.Unit), int64(info.Freeram)*int64(info.Unit)+freeOnCPULists()
	l = &Limit{bootRoom: free - systemShare, bootPages: reservePages()}
	if l.bootPages > 0 {
		l.bootRoom -= pageMapSize
		if err := guardReserve(total, free); err != nil {
			return nil, err
		}
	}
	if l.events, err = cgroups.OpenFile(string(Cgroup), "memory.events.local", unix.O_RDONLY); err != nil {
		return nil, err
	}
	l.takeEvents()
	return l, l.adjust(false)
}

// takeEvents makes the next poll wait for a change.
func (l *Limit) takeEvents() { _, _ = l.events.ReadAt(make([]byte, 256), 0) }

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

// Provide implements [protocol.ProvideMemory].
func (l *Limit) Provide(wanted protocol.Memory) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if wanted.Most > 0 {
		// Anything lower would kill.
		wanted.Most = max(wanted.Most, Cgroup.Amount("memory.current"))
		l.watching.Do(func() { go l.watch() })
	}
	l.budget.inUse = inUse()
	l.budget.want(wanted)
	return l.adjust(false)
}

// watch moves the mark when the containers pass it, and while it is above its lowest.
func (l *Limit) watch() {
	for timeout := -1; ; {
		if _, err := unix.Poll([]unix.PollFd{{Fd: int32(l.events.Fd()), Events: unix.POLLPRI}}, timeout); errors.Is(err, unix.EINTR) {
			continue
		}
		l.takeEvents()
		l.mu.Lock()
		before := l.set
		err := l.adjust(true)
		after, grown := l.set, l.budget.wanted.Most > 0 && l.budget.inUse > leastMark-cacheShare
		l.mu.Unlock()
		if err != nil {
			logrus.Warnf("give the containers memory: %v", err)
		}
		if timeout = -1; grown {
			timeout = int(recheckInterval.Milliseconds())
		}
		if after == before {
			time.Sleep(quietTime)
		}
	}
}

// adjust takes what is needed from the reserve. The containers get each page as it comes.
func (l *Limit) adjust(pressed bool) error {
	for b := &l.budget; ; {
		left := reservePages()
		b.room, b.reserve, b.cpus = l.bootRoom+(l.bootPages-left)*pageYield, left*pageYield, runtime.NumCPU()
		if b.wanted.Most > 0 {
			b.inUse = inUse()
		}
		ceiling.Store(b.ceiling())
		if err := l.write(b.marks()); err != nil || !b.isShort(pressed) {
			return err
		}
		if err := shrinkReserve(left - 1); err != nil {
			return err
		}
	}
}

func (l *Limit) write(wanted marks) error {
	for _, mark := range []struct {
		file   string
		set    *int64
		wanted int64
	}{{"memory.max", &l.set.max, wanted.max}, {"memory.high", &l.set.high, wanted.high}} {
		if *mark.set == mark.wanted {
			continue
		}
		value := strconv.FormatInt(mark.wanted, 10)
		if mark.wanted == 0 {
			value = "max"
		}
		if err := Cgroup.Write(mark.file, value); err != nil {
			return err
		}
		*mark.set = mark.wanted
	}
	return nil
}

func inUse() int64 {
	stat, _ := cgroups.ReadFile(string(Cgroup), "memory.stat") // Without it, all counts as in use.
	return Cgroup.Amount("memory.current") - max(0, idleCache(stat)-protected(string(Cgroup)))
}

// protected returns what memory.min keeps for the cgroups in dir. The kernel does not
// drop that cache, so a mark that counted on it would hold their jobs for ever.
func protected(dir string) (sum int64) {
	read := func(child, file string) int64 {
		text, _ := os.ReadFile(filepath.Join(dir, child, file)) // One that is gone has nothing.
		amount, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
		if string(text) == "max\n" {
			return math.MaxInt64
		}
		return amount
	}
	children, _ := os.ReadDir(dir)
	for _, child := range children {
		if child.IsDir() {
			sum += min(read(child.Name(), "memory.min"), read(child.Name(), "memory.current"))
		}
	}
	return sum
}
