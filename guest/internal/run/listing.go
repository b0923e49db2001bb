package run

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
)

// listingGuard keeps the random names of scratch directories from programs under
// /.csbx/run. No mode does that for root. Nor does Landlock, for one that may make
// files in /, since the rule which allows that covers all below.
type listingGuard struct {
	mu sync.Mutex
	// opens is nil until the container's first /.csbx/run.
	opens *os.File
}

// start holds each open of dir itself from now on, unless it does already.
func (l *listingGuard) start(dir string, g *Group) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.opens != nil {
		return nil
	}
	// From a full queue the kernel would let an open pass.
	fd, err := unix.FanotifyInit(unix.FAN_CLASS_CONTENT|unix.FAN_UNLIMITED_QUEUE|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY|unix.O_CLOEXEC)
	if err == nil {
		if err = unix.FanotifyMark(fd, unix.FAN_MARK_ADD, unix.FAN_OPEN_PERM|unix.FAN_ONDIR, unix.AT_FDCWD, dir); err != nil {
			unix.Close(fd)
		}
	}
	if err != nil {
		return fmt.Errorf("hide the scratch directories: %w", err)
	}
	l.opens = os.NewFile(uintptr(fd), "fanotify")
	go answerOpens(l.opens, g)
	return nil
}

func answerOpens(opens *os.File, g *Group) {
	for {
		var event unix.FanotifyEventMetadata
		if err := binary.Read(opens, binary.NativeEndian, &event); errors.Is(err, os.ErrClosed) {
			return
		} else if err != nil {
			continue // The kernel has failed that open.
		}
		unix.Close(int(event.Fd)) // The answer needs only its number.
		response := unix.FanotifyResponse{Fd: event.Fd, Response: unix.FAN_ALLOW}
		if g.keepsApart(int(event.Pid)) {
			response.Response = unix.FAN_DENY
		}
		_ = binary.Write(opens, binary.NativeEndian, response) // The process may have ended.
	}
}

// close does not wait for the kernel, which takes a grace period over that.
func (l *listingGuard) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.opens != nil {
		go l.opens.Close()
	}
}

// keepsApart tells whether a process is in a run of /.csbx/run.
func (g *Group) keepsApart(pid int) bool {
	home := cgroup.Of(pid)
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.ContainsFunc(g.live, func(r *Run) bool { return r.Caller != 0 && r.cgroup.Contains(home) })
}
