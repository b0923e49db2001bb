package fuse

import (
	"errors"
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"
)

// Mount returns a detached mount that any user may use, and that device serves, which is
// an open /dev/fuse. rootType is S_IFDIR or S_IFREG, and attributes are those of fsmount.
func Mount(device int, rootType uint32, attributes int) (int, error) {
	context, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer unix.Close(context)
	err = unix.FsconfigSetFlag(context, "allow_other")
	for key, value := range map[string]string{"fd": strconv.Itoa(device), "rootmode": fmt.Sprintf("%o", rootType), "user_id": "0", "group_id": "0"} {
		err = errors.Join(err, unix.FsconfigSetString(context, key, value))
	}
	if err == nil {
		err = unix.FsconfigCreate(context)
	}
	if err != nil {
		return -1, err
	}
	return unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, attributes|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC)
}
