package passthrough

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Limits bounds what a guest can make the server hold, over all exports.
type Limits struct {
	// Nodes counts inodes that the guest remembers. At half of it the guest is
	// asked to forget the unused ones.
	Nodes int
	// Descriptors counts those held for open files, unlinked files and locks.
	Descriptors int
	// CachedDescriptors counts those kept only to save opening them again.
	CachedDescriptors int
	// Watches counts inotify watches. With none, inotify is not used.
	Watches int
	// WatchUser is the uid whose inotify instances and watches are used. Root's
	// are few, and the host's daemons need them.
	WatchUser int
}

// usage counts what Limits and the constants beside it bound. Workers check and add
// with no common lock, so each can go past a limit by one request.
type usage struct {
	workers, nodes, links, handles, descriptors, lockRanges, watches, changes counter
}

type counter struct{ atomic.Int64 }

func (c *counter) add(n int) { c.Add(int64(n)) }
func (c *counter) get() int  { return int(c.Load()) }

// MaxExports bounds the exports of a sandbox.
const MaxExports = 1024

// ErrTooManyExports refuses an export beyond [MaxExports].
var ErrTooManyExports = fmt.Errorf("a sandbox can have at most %d mounts, counting those below its bind mounts", MaxExports)

const (
	maxHandles     = 1 << 16
	maxAbsentNames = 1 << 15
	maxSyncJobs    = 16
	// maxPath bounds a path that is put together from nodes.
	maxPath = 32 << 10

	// releasePatience is how long Release waits for a worker.
	releasePatience = time.Second
	// displacedFor is how long a file that the host has removed can still be opened.
	displacedFor = 2 * time.Second
	// These two are the least and most time between refreshes of an overlay.
	firstRefresh   = 20 * time.Millisecond
	slowestRefresh = time.Minute

	// forever is for names that the guest must never ask about again.
	forever = 100 * 365 * 24 * time.Hour
	// watchedTimeout is how long the guest may cache what inotify covers.
	watchedTimeout = 24 * time.Hour
	// dirWatchedTimeout is for a file that only its directory's watch covers,
	// which misses writes through a link made elsewhere since.
	dirWatchedTimeout = time.Minute
	// unwatchedTimeout is how long it may cache anything else.
	unwatchedTimeout = 250 * time.Millisecond
	// tidyInterval is the delay of work that need not hold up a reply.
	tidyInterval = time.Second
	// idleAfter is how long a worker is idle before it gives memory back.
	idleAfter = 2 * time.Second
)

// HostLimits returns the limits that suit this process and host. It reads /proc.
func HostLimits() (Limits, error) {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return Limits{}, fmt.Errorf("read the descriptor limit: %w", err)
	}
	text, _ := os.ReadFile("/proc/sys/fs/inotify/max_user_watches")
	watches, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		watches = 8192
	}
	return limitsFor(files.Cur, watches)
}

func limitsFor(openFiles uint64, hostWatches int) (Limits, error) {
	const reserved, least = 64, 128
	if openFiles < least {
		return Limits{}, fmt.Errorf("a limit of %d open files is too low to share files: raise it to %d or more", openFiles, least)
	}
	usable := int(min(openFiles, maxHandles)) - reserved
	cached := min(usable/4, 4096)
	return Limits{
		Nodes:             1 << 18,
		Descriptors:       usable - cached,
		CachedDescriptors: cached,
		Watches:           min(hostWatches, 1<<15),
	}, nil
}
