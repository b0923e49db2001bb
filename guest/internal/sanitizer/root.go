package sanitizer

import (
	"errors"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
)

// root is a container's view of its files, which outlasts its processes: a finding
// is often the last thing that they do.
type root struct {
	dir *os.File
	// namespace keeps the mounts below dir attached.
	namespace *os.File
	// gated is the device of the defaults. To open one, the agent would wait for itself.
	gated uint64
}

// user is who a process is to the file system.
type user struct{ uid, gid int }

func openRoot(pid int) (*root, error) {
	dir, err := unix.Open(proc.Path(pid, "root"), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("open the container's root", err)
	}
	r := &root{dir: os.NewFile(uintptr(dir), "root")}
	if r.namespace, err = os.Open(proc.Path(pid, "ns/mnt")); err != nil {
		return nil, errors.Join(err, r.dir.Close())
	}
	return r, nil
}

// find returns an O_PATH descriptor. No link leads out of the root.
func (r *root) find(name string) (fd int, err error) {
	conn, err := r.dir.SyscallConn()
	if err != nil {
		return -1, err
	}
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	closed := conn.Control(func(dir uintptr) {
		// EAGAIN says that a rename or a mount anywhere raced with a "..".
		for range 8 {
			if fd, err = unix.Openat2(int(dir), name, &how); !errors.Is(err, unix.EAGAIN) {
				return
			}
		}
	})
	return fd, errors.Join(closed, err)
}

// openFor opens a regular file that a workload has named, with its user's rights, or
// returns nil.
func (r *root) openFor(u user, name string) (file *os.File) {
	onSpareThread(func() {
		if errors.Join(unix.Setfsgid(u.gid), unix.Setfsuid(u.uid)) == nil {
			file = r.openRegular(name)
		}
	})
	return file
}

// onSpareThread runs work on a thread that ends with it.
func onSpareThread(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		if runtime.LockOSThread(); unix.Gettid() != unix.Getpid() {
			work()
			return
		}
		// The first thread never ends, and is the one that /proc/self tells of.
		defer runtime.UnlockOSThread()
		onSpareThread(work)
	}()
	<-done
}

func (r *root) openRegular(name string) *os.File {
	found, err := r.find(name)
	if err != nil {
		return nil
	}
	defer unix.Close(found)
	// The kernel's own files have no size. What they show depends on who reads.
	var stat unix.Stat_t
	if unix.Fstat(found, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Size == 0 || stat.Dev == r.gated {
		return nil
	}
	return openPlain(ownPath(found))
}

// openPlain spares a shared file's server the question whether the file can be polled.
func openPlain(name string) *os.File {
	fd, err := unix.Open(name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(fd), name)
}

func (r *root) close() {
	r.dir.Close()
	r.namespace.Close()
}

// ownPath leads to the file of one of the agent's descriptors.
func ownPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }
