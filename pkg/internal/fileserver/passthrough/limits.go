package passthrough

import (
	"fmt"
	"os"
	"strconv"
	"strings"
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
}

const (
	maxExports     = 1024
	maxHandles     = 1 << 16
	maxAbsentNames = 1 << 15
	maxLockRanges  = 1 << 14
	maxLockWaiters = 1024
	maxSyncJobs    = 16
	maxHeldFrames  = 1024
	// maxHeldBytes is how far a guest that does not wait for replies can get
	// ahead of its write rate.
	maxHeldBytes = 8 << 20

	// watchedTimeout is how long the guest may cache what inotify covers.
	watchedTimeout = 24 * time.Hour
	// folderWatchedTimeout is for a file that only its folder's watch covers,
	// which misses writes through a link made elsewhere since.
	folderWatchedTimeout = time.Minute
	// unwatchedTimeout is how long it may cache anything else.
	unwatchedTimeout = 250 * time.Millisecond
	// tidyInterval is the delay of work that need not hold up a reply.
	tidyInterval = time.Second
	// restAfter is how long the server is idle before it gives memory back.
	restAfter = 2 * time.Second
)

// HostLimits returns the limits that suit this process and host. It reads /proc.
func HostLimits() (Limits, error) {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return Limits{}, fmt.Errorf("read the descriptor limit: %w", err)
	}
	// Every sandbox and root daemon on the host draws on the same watches.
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
	cached := min(usable/4, 1024)
	return Limits{
		Nodes:             1 << 18,
		Descriptors:       usable - cached,
		CachedDescriptors: cached,
		Watches:           min(hostWatches/4, 1<<15),
	}, nil
}
