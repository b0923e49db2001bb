package passthrough

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/wire"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// step encodes a request for the fuzz target: opcode, node, length and body, in
// a form that mutation seldom breaks.
func step(op wire.Opcode, node byte, parts ...[]byte) []byte {
	body := bytes.Join(parts, nil)
	return append([]byte{byte(op), node, byte(len(body))}, body...)
}

func encode[T any](v T) []byte { return wire.Append(nil, v) }

// FuzzRequests runs sequences of requests. The server must not panic, must leave
// all outside its export alone, and must have nothing left once it is released.
func FuzzRequests(f *testing.F) {
	if os.Getuid() != 0 {
		f.Skip("each run gets a root folder of its own, which needs root")
	}
	// Nodes 2, 3 and 4 are a file, a folder and a symlink. Handle 5 is the file's.
	prelude := bytes.Join([][]byte{
		step(wire.OpInit, 0, encode(wire.InitIn{Major: wire.Major, Minor: wire.Minor})),
		step(wire.OpLookup, 1, []byte("file\x00")), step(wire.OpLookup, 1, []byte("dir\x00")), step(wire.OpLookup, 1, []byte("link\x00")),
		step(wire.OpOpen, 2, encode(wire.OpenIn{Flags: unix.O_RDWR})),
	}, nil)
	name, transfer := []byte("new\x00"), encode(wire.IOIn{Handle: 5, Size: 4})
	lock := func(owner uint64) []byte {
		return encode(wire.LockIn{Handle: 5, Owner: owner, Lock: wire.Lock{End: 9, Type: unix.F_WRLCK}})
	}
	for _, seed := range [][][]byte{
		{step(wire.OpWrite, 2, transfer, name), step(wire.OpRead, 2, transfer), step(wire.OpFsync, 2, transfer), step(wire.OpRelease, 2, transfer)},
		{step(wire.OpCreate, 3, encode(wire.CreateIn{}), name), step(wire.OpUnlink, 3, name), step(wire.OpForget, 6, encode(uint64(1)))},
		{step(wire.OpMkdir, 3, encode(wire.MkdirIn{}), name), step(wire.OpRename, 3, encode(uint64(1)), name, name), step(wire.OpRmdir, 1, name)},
		{step(wire.OpRename2, 1, encode(wire.RenameIn{NewDir: 1, Flags: unix.RENAME_EXCHANGE}), []byte("dir\x00link\x00")), step(wire.OpLookup, 3, name)},
		{step(wire.OpLink, 3, encode(uint64(4)), name), step(wire.OpReaddirplus, 3, encode(wire.IOIn{Size: 4096})), step(wire.OpReadlink, 4)},
		{step(wire.OpSymlink, 1, name, []byte("/marker\x00")), step(wire.OpMknod, 1, encode(wire.MknodIn{Mode: unix.S_IFCHR}), []byte("c\x00"))},
		{step(wire.OpSetattr, 4, encode(wire.SetattrIn{Valid: math.MaxUint32})), step(wire.OpSetattr, 2, encode(wire.SetattrIn{Valid: math.MaxUint32}))},
		{step(wire.OpSetxattr, 2, encode(wire.SetxattrIn{}), []byte("user.a\x00")), step(wire.OpListxattr, 2, encode(wire.Count{N: 9}))},
		{step(wire.OpSetlk, 2, lock(1)), step(wire.OpSetlkw, 2, lock(2)), step(wire.OpGetlk, 2, lock(3)), step(wire.OpFlush, 2, transfer)},
		{step(wire.OpTmpfile, 1, encode(wire.CreateIn{})), step(wire.OpFallocate, 2, encode(wire.FallocateIn{Handle: 5, Length: 9}))},
		{step(wire.OpLookup, 1, []byte("..\x00")), step(wire.OpUnlink, 1, []byte("../marker\x00"))},
		{step(wire.OpBatchForget, 0, encode([5]uint64{2, 2, 1, 3, 1})), step(wire.OpStatfs, 1), prelude},
	} {
		f.Add(false, bytes.Join(seed, nil))
		f.Add(true, bytes.Join(seed, nil))
	}
	f.Fuzz(func(t *testing.T, root bool, steps []byte) {
		result := make(chan error)
		go func() {
			runtime.LockOSThread() // for good: the thread's root is about to change
			result <- runSteps(root, append(bytes.Clone(prelude), steps...))
		}()
		if err := <-result; err != nil {
			t.Fatal(err)
		}
	})
}

// enterScratchRoot makes a new tmpfs the thread's root, so that not even a broken
// server could touch the machine. It returns the root's descriptor.
func enterScratchRoot() (int, error) {
	fs, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer closeFD(fs)
	if err := errors.Join(unix.FsconfigSetString(fs, "size", "4m"), unix.FsconfigCreate(fs)); err != nil {
		return -1, err
	}
	root, err := unix.Fsmount(fs, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NODEV)
	if err != nil {
		return -1, err
	}
	descriptors, err := unix.Open("/proc/self/fd", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer closeFD(descriptors)
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return -1, err
	}
	return root, errors.Join(unix.Fchdir(root), unix.Chroot("."), unix.Fchdir(descriptors))
}

func outside() (state [2]unix.Statx_t) {
	state[0], _ = statAt(unix.AT_FDCWD, "/")
	state[1], _ = statAt(unix.AT_FDCWD, "/marker")
	return state
}

func runSteps(root bool, steps []byte) error {
	scratch, err := enterScratchRoot()
	if err != nil {
		return err
	}
	defer closeFD(scratch)
	err = errors.Join(os.MkdirAll("/export/dir", 0o755), os.WriteFile("/export/file", nil, 0o644),
		os.WriteFile("/marker", []byte("secret"), 0o644), os.Symlink("/marker", "/export/link"))
	tree, openErr := openPath(scratch, "export")
	// Closing an inotify instance takes milliseconds, so all runs share one.
	s, newErr := New(".", Limits{Nodes: 16, Descriptors: 8, CachedDescriptors: 4})
	if err := errors.Join(err, openErr, newErr); err != nil {
		return err
	}
	s.watcher.fd, s.limits.Watches = sharedInotify(), 6
	before := outside()
	m, _, err := s.Add(Export{Root: root, Budget: &Budget{Bytes: 1 << 20}}, tree)
	if err != nil {
		return err
	}

	for len(steps) >= 3 && err == nil {
		body := steps[3:min(3+int(steps[2]), len(steps))]
		header := wire.InHeader{Len: uint32(40 + len(body)), Opcode: wire.Opcode(steps[0]), Node: uint64(steps[1])}
		steps = steps[3+len(body):]
		s.mu.Lock()
		err = s.handleFrame(fileshare.Frame{Kind: fileshare.KindMessage, Export: m.ID, Payload: append(encode(header), body...)})
		s.runDue(time.Now().Add(time.Hour))
		s.out = s.out[:0]
		s.mu.Unlock()
	}
	s.Release("")
	for running := true; running; runtime.Gosched() {
		s.mu.Lock()
		running = s.syncJobs > 0
		s.mu.Unlock()
	}
	closeFD(s.wake)
	if s.used != (usage{}) || s.cache.count != 0 || len(s.watcher.nodes) != 0 || len(s.waiters.list) != 0 {
		return fmt.Errorf("left over: %+v, %d cached, %d watches, %d waiters", s.used, s.cache.count, len(s.watcher.nodes), len(s.waiters.list))
	}
	if outside() != before {
		return errors.New("something outside the export was read or changed")
	}
	return err
}

var sharedInotify = sync.OnceValue(func() int { return newWatcher(true).fd })
