package sanitizer

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// afl-fuzz refuses to start if cores go to a program, which it expects to hold each crash
// up. The agent lets those of its targets go at once, and writes a file named core where
// one is due. So a container is shown the kernel's default.
const (
	corePattern      = protocol.SysctlDir + "/kernel/core_pattern"
	shownCorePattern = protocol.ConfinementDir + "/core_pattern"
)

// coverCorePattern mounts the one on the other, read-only as its directory is. libcontainer
// would mount only /dev/null there, which takes writes.
func (r *root) coverCorePattern() error {
	target, err := r.find(corePattern)
	if err != nil {
		return nil //nolint:nilerr // With no /proc, there is nothing to cover.
	}
	defer unix.Close(target)
	source, err := r.find(shownCorePattern)
	if err != nil {
		return err
	}
	defer unix.Close(source)
	onSpareThread(func() {
		if err = errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(r.namespace.Fd()), unix.CLONE_NEWNS)); err != nil {
			return
		}
		var tree int
		if tree, err = unix.OpenTree(source, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH); err == nil {
			err = errors.Join(unix.MoveMount(tree, "", target, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH), unix.Close(tree))
		}
	})
	return err
}
