package passthrough

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/inotify"
	"github.com/csbx/csbx/pkg/internal/fileserver/router"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// step encodes a request for the fuzz target: opcode, node, length and body, in
// a form that mutation seldom breaks.
func step(op fuse.Opcode, node byte, parts ...[]byte) []byte {
	body := bytes.Join(parts, nil)
	return append([]byte{byte(op), node, byte(len(body))}, body...)
}

// answered is added to the opcode of a request that the relay has answered.
const answered = 128

func encode[T any](v T) []byte { return fuse.Append(nil, v) }

// FuzzRequests runs sequences of requests. The server must not panic, must leave
// all outside its export alone, and must have nothing left once it is released.
func FuzzRequests(f *testing.F) {
	if os.Getuid() != 0 {
		f.Skip("each run gets a root folder of its own, which needs root")
	}
	// Node 2 is the top. 3, 4 and 5 are a file, a folder and a symlink. Handle 6 is the file's.
	prelude := bytes.Join([][]byte{
		step(fuse.OpInit, 0, encode(fuse.InitIn{Major: fuse.Major, Minor: fuse.Minor})),
		step(fuse.OpLookup, 2, []byte("file\x00")), step(fuse.OpLookup, 2, []byte("dir\x00")), step(fuse.OpLookup, 2, []byte("link\x00")),
		step(fuse.OpOpen, 3, encode(fuse.OpenIn{Flags: unix.O_RDWR})),
	}, nil)
	name, transfer := []byte("new\x00"), encode(fuse.IOIn{Handle: 6, Size: 4})
	lock := func(owner uint64) []byte {
		return encode(fuse.LockIn{Handle: 6, Owner: owner, Lock: fuse.Lock{End: 9, Type: unix.F_WRLCK}})
	}
	command := func(name string) []byte {
		return step(fuse.OpGetxattr, 1, encode(fuse.Count{N: fileshare.ChangesSize}), []byte(name+"\x00"))
	}
	for _, seed := range [][][]byte{
		{step(fuse.OpWrite, 3, transfer, name), step(fuse.OpRead, 3, transfer), step(fuse.OpFsync, 3, transfer), step(fuse.OpRelease, 3, transfer)},
		{step(fuse.OpCreate, 4, encode(fuse.CreateIn{}), name), step(fuse.OpUnlink, 4, name), step(fuse.OpForget, 7, encode(uint64(1)))},
		{step(fuse.OpMkdir, 4, encode(fuse.MkdirIn{}), name), step(fuse.OpRename, 4, encode(uint64(2)), name, name), step(fuse.OpRmdir, 2, name)},
		{step(fuse.OpRename2, 2, encode(fuse.RenameIn{NewDir: 2, Flags: unix.RENAME_EXCHANGE}), []byte("dir\x00link\x00")), step(fuse.OpLookup, 4, name)},
		{step(fuse.OpLink, 4, encode(uint64(5)), name), step(fuse.OpReaddirplus, 4, encode(fuse.IOIn{Size: 4096})), step(fuse.OpReadlink, 5)},
		{step(fuse.OpSymlink, 2, name, []byte("/marker\x00")), step(fuse.OpMknod, 2, encode(fuse.MknodIn{Mode: unix.S_IFCHR}), []byte("c\x00"))},
		{step(fuse.OpSetattr, 5, encode(fuse.SetattrIn{Valid: math.MaxUint32})), step(fuse.OpSetattr, 3, encode(fuse.SetattrIn{Valid: math.MaxUint32}))},
		{step(fuse.OpSetxattr, 3, encode(fuse.SetxattrIn{}), []byte("user.a\x00")), step(fuse.OpListxattr, 3, encode(fuse.Count{N: 9}))},
		{step(fuse.OpSetlk, 3, lock(1)), step(fuse.OpSetlkw, 3, lock(2)), step(fuse.OpGetlk, 3, lock(3)), step(fuse.OpFlush, 3, transfer)},
		{step(fuse.OpTmpfile, 2, encode(fuse.CreateIn{})), step(fuse.OpFallocate, 3, encode(fuse.FallocateIn{Handle: 6, Length: 9}))},
		{step(fuse.OpLookup, 2, []byte("..\x00")), step(fuse.OpUnlink, 2, []byte("../marker\x00"))},
		{step(fuse.OpLookup, 1, []byte("top1\x00")), step(fuse.OpGetattr, 1), step(fuse.OpUnlink, 1, []byte("top1\x00"))},
		{command(fileshare.ReplayBegin), command(fileshare.ReplayNext), command(fileshare.ReplayStep + "0"), step(fuse.OpLookup, 1, []byte("3\x00")), step(fuse.OpUnlink, 2, name)},
		{step(answered+fuse.OpOpen, 3, encode(fuse.OpenIn{})), step(answered+fuse.OpOpen, 3, encode(fuse.OpenIn{})), step(answered+fuse.OpWrite, 3, transfer, name)},
		{step(fuse.OpCreate, 4, encode(fuse.CreateIn{Flags: unix.O_WRONLY}), name), step(answered+fuse.OpSetattr, 7, encode(fuse.SetattrIn{Valid: fuse.SetMtime}))},
		{step(answered+fuse.OpSetattr, 3, encode(fuse.SetattrIn{Valid: fuse.SetSize})), step(fuse.OpListxattr, 3, encode(fuse.Count{}))},
		{step(fuse.OpBatchForget, 0, encode([5]uint64{2, 3, 1, 4, 1})), step(fuse.OpStatfs, 2), prelude},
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
	if err := errors.Join(err, openErr); err != nil {
		return err
	}
	// This thread plays the worker, since the worker's own would have the machine's root.
	s := New(".", Limits{Nodes: 16, Descriptors: 8, CachedDescriptors: 4, Watches: 6}, func(string) {})
	defer s.workers[noDevice].queue.Close()
	st, err := statAt(tree, "")
	if err != nil {
		return err
	}
	w := s.newWorker(s.router.NewQueue())
	// Closing an inotify instance takes milliseconds, so all runs share one.
	w.watcher.inotify = sharedInotify()
	s.workers[numberOf(&st).dev] = w
	before := outside()
	m, _, err := s.Add(Export{Root: root, Budget: &budget.Budget{Bytes: 1 << 20}, NoSetuid: !root}, Tree{Layer: root}, tree)
	if err != nil {
		return err
	}

	for len(steps) >= 3 {
		body := steps[3:min(3+int(steps[2]), len(steps))]
		kind := [...]fileshare.Kind{fileshare.KindMessage, fileshare.KindAnswered}[steps[0]/answered]
		header := fuse.InHeader{Len: uint32(40 + len(body)), Opcode: fuse.Opcode(steps[0] % answered), Node: uint64(steps[1]), PID: 1}
		steps = steps[3+len(body):]
		w.mu.Lock()
		w.handle(router.Job{Frame: fileshare.Frame{Kind: kind, Export: m.ID, Payload: append(encode(header), body...)}})
		w.runDue(time.Now().Add(time.Hour))
		w.out = w.out[:0]
		w.mu.Unlock()
	}
	s.exports[m.ID].released.Store(true)
	s.exports[m.ID].close(s.trees[m.ID])
	for running := true; running; runtime.Gosched() {
		w.mu.Lock()
		running = w.syncJobs > 0
		w.mu.Unlock()
	}
	u := &s.used
	left := []int{
		u.nodes.get(), u.links.get(), u.handles.get(), u.descriptors.get(), u.lockRanges.get(), u.watches.get(), u.changes.get(),
		len(w.refunds.descriptors), len(w.refunds.unlinked), w.cache.Len(), len(w.watcher.nodes), w.waiters.Len(), len(w.deferred.recent),
	}
	if slices.ContainsFunc(left, func(n int) bool { return n != 0 }) {
		return fmt.Errorf("left over: %v", left)
	}
	if outside() != before {
		return errors.New("something outside the export was read or changed")
	}
	return nil
}

var sharedInotify = sync.OnceValue(func() *inotify.Instance {
	in, _ := inotify.Open(0, func() {})
	return in
})
