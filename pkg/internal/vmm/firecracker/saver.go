package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/internal/thread"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// The jail's names for a checkpoint's files. Those of a template are taken.
const (
	savedState  = "saved-state"
	savedMemory = "saved-memory"
)

// The order of the files from OpenSaverFiles.
const (
	stateIndex = iota
	memoryIndex
	apiIndex
	controlPortIndex
	filesPortIndex
	saverFileCount
)

// OpenSaverFiles implements [vmm.Driver]. Firecracker writes all of the VM's memory,
// touched or not, to a path in its jail. So it is given files on a disk, which have
// the name spool for a moment.
//
// The sockets are connected ahead, since the saver cannot reach into the jail.
func (Driver) OpenSaverFiles(ctx context.Context, pid int, spool string) (files vmm.SaverFiles, err error) {
	defer func() {
		if err != nil {
			files.Close()
		}
	}()
	var disk unix.Statfs_t
	if unix.Statfs(filepath.Dir(spool), &disk) == nil && (disk.Type == unix.TMPFS_MAGIC || disk.Type == unix.RAMFS_MAGIC) {
		// The files would count against the sandbox's cgroup, whose OOM killer would end it.
		return nil, fmt.Errorf("the VM's memory must pass through a disk, and %s is itself in memory; move data_dir", filepath.Dir(spool))
	}
	for _, name := range []string{savedState, savedMemory} {
		file, err := lend(pid, spool, name)
		if err != nil {
			return files, fmt.Errorf("give Firecracker a file for its snapshot: %w", err)
		}
		files = append(files, file)
	}
	for _, name := range []string{apiName, vsockName, vsockName} {
		conn, err := jailOf(pid).dial(ctx, name)
		if err != nil {
			return files, err
		}
		file, err := conn.File()
		if conn.Close(); err != nil {
			return files, err
		}
		files = append(files, file)
	}
	return files, nil
}

// lend mounts a new file in the jail, in place of the last checkpoint's. Only a
// file that has a name can be mounted.
func lend(pid int, spool, name string) (*os.File, error) {
	var owner unix.Stat_t
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	file, err := os.OpenFile(spool, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer os.Remove(spool)
	tree, err := unix.OpenTree(int(file.Fd()), "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("open_tree", err), file.Close())
	}
	defer unix.Close(tree)
	// In that namespace the jail is the root, so no link of the VMM's leads out.
	err = thread.Dispose(func() error {
		return steps.InOrder(
			steps.To("leave the program's root", func() error { return unix.Unshare(unix.CLONE_FS) }),
			steps.To("enter the jail", func() error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS) }),
			steps.To("find its user", func() error { return unix.Stat("/", &owner) }),
			steps.To("hand the file over", func() error { return file.Chown(int(owner.Uid), int(owner.Gid)) }),
			steps.To("make a mount point", func() error {
				// Neither is there the first time.
				_, _ = unix.Unmount(name, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW), unix.Unlink(name)
				return unix.Mknod(name, unix.S_IFREG, 0)
			}),
			steps.To("mount it", func() error { return unix.MoveMount(tree, "", unix.AT_FDCWD, name, unix.MOVE_MOUNT_F_EMPTY_PATH) }))
	})
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

type saver struct {
	files vmm.SaverFiles
	api   *api
}

// Saver implements [vmm.VM].
func (*vm) Saver(files vmm.SaverFiles) (vmm.Saver, error) {
	if len(files) != saverFileCount {
		files.Close()
		return nil, errors.New("the files for a snapshot are not Firecracker's")
	}
	// Each socket can be taken over once.
	api := newAPI(func(context.Context, string) (*net.UnixConn, error) { return helper.UnixConn(files[apiIndex]) })
	return &saver{files, api}, nil
}

// Save takes a full snapshot. A diff would need every sandbox to track its
// writes, since the pages of a template all count as touched.
//
// A pause with no snapshot would stop vsock for good. One that fails for its
// files has got far enough.
func (s *saver) Save(ctx context.Context) (state, memory *os.File, err error) {
	return s.files[stateIndex], s.files[memoryIndex], s.api.saveSnapshot(ctx, "Full", savedState, savedMemory)
}

func (s *saver) Resume(ctx context.Context) error {
	s.free()
	return s.api.send(ctx, http.MethodPatch, "/vm", `{"state":"Resumed"}`)
}

func (s *saver) Connect(ctx context.Context, port protocol.Port) (*os.File, error) {
	index := map[protocol.Port]int{protocol.PortControl: controlPortIndex, protocol.PortFiles: filesPortIndex}[port]
	conn, err := helper.UnixConn(s.files[index])
	if err != nil {
		return nil, err
	}
	return joinPort(ctx, conn, port)
}

// free empties the files, which stay mounted.
func (s *saver) free() {
	// Otherwise their room comes free when the VM ends.
	_, _ = s.files[stateIndex].Truncate(0), s.files[memoryIndex].Truncate(0)
}

func (s *saver) Close() {
	s.free()
	s.api.close()
	s.files.Close()
}
