package oci

import (
	"os"
	"os/signal"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// reaper collects the children that nobody waits for: the stages of a launch
// that failed, and whatever an exec clones with CLONE_PARENT. A pid namespace
// cannot end while it has such a zombie, so its container would never exit.
type reaper struct {
	mu sync.Mutex // Guards the fields below.
	// launches counts those in progress, whose children are not known yet.
	launches int
	awaited  map[int]bool
}

var children = reaper{awaited: map[int]bool{}}

// ReapStrays starts to reap every child that is not a [Process].
func ReapStrays() {
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, unix.SIGCHLD)
	go func() {
		for range ended {
			children.reap()
		}
	}()
}

// launch runs start, and leaves the child whose pid that returns to its caller.
func (r *reaper) launch(start func() (int, error)) (pid int, err error) {
	r.update(func() { r.launches++ })
	pid, err = start()
	r.update(func() {
		r.launches--
		if err == nil {
			r.awaited[pid] = true
		}
	})
	return pid, err
}

// forget is for a child that has been waited for.
func (r *reaper) forget(pid int) { r.update(func() { delete(r.awaited, pid) }) }

// update makes a change that may leave a child to be reaped.
func (r *reaper) update(change func()) {
	r.mu.Lock()
	change()
	r.mu.Unlock()
	r.reap()
}

// reap cannot see past an awaited zombie, but forget brings it back.
func (r *reaper) reap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.launches == 0 {
		pid := firstZombie()
		if pid == 0 || r.awaited[pid] {
			return
		}
		_, _ = unix.Wait4(pid, nil, unix.WNOHANG|unix.WALL, nil) // It fails if another has been quicker.
	}
}

// firstZombie returns a child that has ended, without reaping it, or 0.
func firstZombie() int {
	// This is siginfo_t as waitid fills it. unix.Siginfo hides the pid.
	var info struct {
		_   [2]uint64
		pid int32
		_   [108]byte
	}
	_ = unix.Waitid(unix.P_ALL, 0, (*unix.Siginfo)(unsafe.Pointer(&info)), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, nil) // It fails with no child.
	return int(info.pid)
}
