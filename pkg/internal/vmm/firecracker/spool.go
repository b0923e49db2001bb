package firecracker

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/internal/thread"
	"github.com/csbx/csbx/pkg/internal/vmm"
)

// The jail's names for a checkpoint's files. Those of a template are taken.
const (
	savedState  = "saved-state"
	savedMemory = "saved-memory"
)

// openSpools prepares the files to which Firecracker writes a snapshot. That for the devices'
// state is on a disk, has no name but in the jail, and stays there until the VM ends.
func openSpools(p *vmm.Preparation, pid int, spool string) (err error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(filepath.Dir(spool), &disk); err != nil {
		return &os.PathError{Op: "statfs", Path: filepath.Dir(spool), Err: err}
	}
	if disk.Type == unix.TMPFS_MAGIC || disk.Type == unix.RAMFS_MAGIC {
		// The guest's pages would take as much of the host's memory again.
		return fmt.Errorf("the VM's memory must pass through a disk, and %s is itself in memory; move data_dir", filepath.Dir(spool))
	}
	// A VM that was booted has none.
	if p.Base, err = jailOf(pid).openMounted(vmm.MemoryFile, os.O_RDONLY); err != nil {
		return err
	}
	p.MountMemory = func(file *os.File) error { return mountInJail(pid, savedMemory, int(file.Fd())) }
	// A monitor hands a file for the memory back, and does nothing else with it, so this one serves twice.
	for range []int{stateIndex, memoryIndex} {
		file, err := jailOf(pid).openMounted(savedState, os.O_RDWR)
		if err == nil && file == nil {
			file, err = lend(pid, spool, savedState)
		}
		if err != nil {
			return fmt.Errorf("give Firecracker a file for its snapshot: %w", err)
		}
		p.Files = append(p.Files, file)
	}
	return nil
}

// openMounted returns nil unless a file is mounted on the name, which the VMM cannot do.
func (j *jail) openMounted(name string, flags int) (*os.File, error) {
	path, err := os.OpenFile(filepath.Join(j.root, name), unix.O_PATH|unix.O_NOFOLLOW, 0)
	if errors.Is(err, fs.ErrNotExist) {
		_, err = os.Stat(j.root)
		return nil, err
	} else if err != nil {
		return nil, err
	}
	defer path.Close()
	var stat unix.Statx_t
	switch err := unix.Statx(int(path.Fd()), "", unix.AT_EMPTY_PATH, 0, &stat); {
	case err != nil:
		return nil, os.NewSyscallError("statx", err)
	case stat.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT == 0:
		return nil, errors.New("a checkpoint on Firecracker needs Linux 5.8 or later")
	case stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0:
		return nil, nil
	}
	return os.OpenFile(fmt.Sprint("/proc/self/fd/", path.Fd()), flags, 0)
}

// lend mounts a new file of the VMM's user in the jail. Only a file that has a name can be
// mounted, so it has the name spool for a moment.
func lend(pid int, spool, name string) (*os.File, error) {
	var owner unix.Stat_t
	if err := unix.Stat(jailOf(pid).root, &owner); err != nil {
		return nil, os.NewSyscallError("stat", err)
	}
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
	if err = file.Chown(int(owner.Uid), int(owner.Gid)); err == nil {
		err = mountInJail(pid, name, tree)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// mountInJail attaches a detached mount of a file, in place of any that has the name.
func mountInJail(pid int, name string, tree int) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	// In that namespace the jail is the root, so no link of the VMM's leads out.
	return thread.Dispose(func() error {
		return steps.InOrder(
			steps.To("leave the program's root", func() error { return unix.Unshare(unix.CLONE_FS) }),
			steps.To("enter the jail", func() error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS) }),
			steps.To("make a mount point", func() error {
				// Neither is there the first time.
				_, _ = unix.Unmount(name, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW), unix.Unlink(name)
				return unix.Mknod(name, unix.S_IFREG, 0)
			}),
			steps.To("mount it", func() error { return unix.MoveMount(tree, "", unix.AT_FDCWD, name, unix.MOVE_MOUNT_F_EMPTY_PATH) }))
	})
}
