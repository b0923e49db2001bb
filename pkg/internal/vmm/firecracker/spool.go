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

// openSpools opens the files to which Firecracker writes a snapshot. They are on a disk,
// and have no name but in the jail. They stay there until the VM ends, since each
// snapshot has only the pages that were written after the last one.
func openSpools(p *vmm.Preparation, pid int, spool string) (err error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(filepath.Dir(spool), &disk); err != nil {
		return &os.PathError{Op: "statfs", Path: filepath.Dir(spool), Err: err}
	}
	if disk.Type == unix.TMPFS_MAGIC || disk.Type == unix.RAMFS_MAGIC {
		// The files would count against the sandbox's cgroup, whose OOM killer would end it.
		return fmt.Errorf("the VM's memory must pass through a disk, and %s is itself in memory; move data_dir", filepath.Dir(spool))
	}
	// A VM that was booted has none.
	if p.Base, err = jailOf(pid).openMounted(vmm.MemoryFile, os.O_RDONLY); err != nil {
		return err
	}
	seeds := map[string]*os.File{}
	if !hasExactHoles(&disk) {
		seeds[savedMemory], p.Base = p.Base, nil
		defer seeds[savedMemory].Close()
	}
	for _, name := range []string{savedState, savedMemory} {
		file, err := jailOf(pid).openMounted(name, os.O_RDWR)
		if err == nil && file == nil {
			file, err = lend(pid, spool, name, seeds[name])
		}
		if err != nil {
			return fmt.Errorf("give Firecracker a file for its snapshot: %w", err)
		}
		p.Files = append(p.Files, file)
	}
	return nil
}

// hasExactHoles tells whether a file's holes are just the pages that were not written.
// ZFS makes holes of zeros, and it and XFS may take more than a page for data. There,
// Firecracker writes into a copy of the memory that the VM started from.
func hasExactHoles(disk *unix.Statfs_t) bool {
	return disk.Type == unix.EXT4_SUPER_MAGIC && disk.Bsize <= int64(os.Getpagesize())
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

// lend mounts a new file in the jail: a copy of seed, or with nil an empty one. Only a
// file that has a name can be mounted, so it has the name spool for a moment.
func lend(pid int, spool, name string, seed *os.File) (*os.File, error) {
	file, err := os.OpenFile(spool, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer os.Remove(spool)
	if seed != nil && unix.IoctlFileClone(int(file.Fd()), int(seed.Fd())) != nil {
		// Firecracker would sync it too, but while the container is frozen.
		err = errors.Join(vmm.CopySparse(file, seed), file.Sync())
	}
	if err == nil {
		err = mountInJail(pid, name, file)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func mountInJail(pid int, name string, file *os.File) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	tree, err := unix.OpenTree(int(file.Fd()), "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err != nil {
		return os.NewSyscallError("open_tree", err)
	}
	defer unix.Close(tree)
	// In that namespace the jail is the root, so no link of the VMM's leads out.
	return thread.Dispose(func() error {
		var owner unix.Stat_t
		return steps.InOrder(
			steps.To("leave the program's root", func() error { return unix.Unshare(unix.CLONE_FS) }),
			steps.To("enter the jail", func() error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS) }),
			steps.To("find its user", func() error { return unix.Stat("/", &owner) }),
			steps.To("hand the file over", func() error { return file.Chown(int(owner.Uid), int(owner.Gid)) }),
			steps.To("make a mount point", func() error {
				_ = unix.Unlink(name) // Only a checkpoint that was killed leaves one.
				return unix.Mknod(name, unix.S_IFREG, 0)
			}),
			steps.To("mount it", func() error { return unix.MoveMount(tree, "", unix.AT_FDCWD, name, unix.MOVE_MOUNT_F_EMPTY_PATH) }))
	})
}
