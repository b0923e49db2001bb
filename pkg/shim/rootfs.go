package shim

import (
	"errors"
	"fmt"
	"os"
	goruntime "runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/mount"
	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/thread"
)

func mountRoot(layers []*types.Mount, root string) error {
	if len(layers) == 0 {
		return nil
	}
	if err := os.MkdirAll(root, 0o711); err != nil {
		return err
	}
	for _, layer := range layers {
		if err := mountLayer(layer, root); err != nil {
			return fmt.Errorf("mount the container's root: %w", err)
		}
	}
	return nil
}

// mountLayer also obeys the options uidmap and gidmap, which snapshotters send
// from containerd 2.0 on for a container with a user namespace.
func mountLayer(layer *types.Mount, root string) error {
	m := mount.Mount{Type: layer.Type, Source: layer.Source, Options: slices.Clone(layer.Options)}
	target, err := securejoin.SecureJoin(root, layer.Target)
	if err != nil {
		return err
	}
	uids, gids := takeOption(&m, "uidmap"), takeOption(&m, "gidmap")
	if uids == "" && gids == "" {
		return m.Mount(target)
	}
	userns, err := newUserNamespace(uids, gids)
	if err != nil {
		return err
	}
	defer userns.Close()
	var tree int
	if err := thread.Dispose(func() (err error) {
		tree, err = mountMapped(m, target, userns)
		return err
	}); err != nil {
		return err
	}
	return attach(tree, target)
}

// takeOption removes the option name=VALUE, and returns the value.
func takeOption(m *mount.Mount, name string) (value string) {
	m.Options = slices.DeleteFunc(m.Options, func(option string) bool {
		text, found := strings.CutPrefix(option, name+"=")
		if found {
			value = text
		}
		return found
	})
	return value
}

// mountMapped returns a detached mount whose files' owners are shifted. It moves
// its thread to a mount namespace of its own, and works in a tmpfs on stage: the
// daemon would remove the image's files through a layer that a killed shim left mounted.
func mountMapped(m mount.Mount, stage string, userns *os.File) (int, error) {
	const merged = "merged"
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return -1, os.NewSyscallError("unshare", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return -1, os.NewSyscallError("mount", err)
	}
	if err := unix.Mount("tmpfs", stage, "tmpfs", 0, ""); err != nil {
		return -1, os.NewSyscallError("mount", err)
	}
	if err := errors.Join(os.Chdir(stage), os.Mkdir(stage+"/"+merged, 0o755)); err != nil {
		return -1, err
	}
	if m.Type == "overlay" {
		// An overlay cannot be mapped, but its layers can. The upper one has the host's ids already.
		var names []string
		for i, lower := range strings.Split(takeOption(&m, "lowerdir"), ":") {
			name := strconv.Itoa(i)
			if err := os.Mkdir(name, 0o755); err != nil {
				return -1, err
			}
			tree, err := cloneTree(lower, userns)
			if err == nil {
				err = attach(tree, name)
			}
			if err != nil {
				return -1, err
			}
			names = append(names, name)
		}
		m.Options, userns = append(m.Options, "lowerdir="+strings.Join(names, ":")), nil
	}
	if err := m.Mount(merged); err != nil {
		return -1, err
	}
	return cloneTree(merged, userns)
}

// cloneTree returns a detached copy of the mounts at path, with the ids of userns if there is one.
func cloneTree(path string, userns *os.File) (int, error) {
	tree, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return -1, &os.PathError{Op: "open_tree", Path: path, Err: err}
	}
	if userns == nil {
		return tree, nil
	}
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(userns.Fd())}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr); err != nil {
		return -1, errors.Join(&os.PathError{Op: "map the ids of", Path: path, Err: err}, unix.Close(tree))
	}
	return tree, nil
}

// attach mounts a detached tree, and closes it.
func attach(tree int, target string) error {
	defer unix.Close(tree)
	return os.NewSyscallError("move_mount", unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

// newUserNamespace takes maps of the form CONTAINER:HOST:SIZE,...
func newUserNamespace(uids, gids string) (*os.File, error) {
	uidMap, uidErr := parseIDMap(uids)
	gidMap, gidErr := parseIDMap(gids)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return nil, err
	}
	// Only a process can make one. Being traced stops this one before it runs any code.
	goruntime.LockOSThread()
	defer goruntime.UnlockOSThread()
	holder, err := os.StartProcess("/proc/self/exe", []string{"csbx-userns"}, &os.ProcAttr{Sys: &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER, UidMappings: uidMap, GidMappings: gidMap, Ptrace: true, Pdeathsig: unix.SIGKILL,
	}})
	if err != nil {
		return nil, fmt.Errorf("make a user namespace: %w", err)
	}
	defer func() { _, _ = holder.Kill(), holder.Release() }() // The shim's reaper waits for it.
	return os.Open(fmt.Sprintf("/proc/%d/ns/user", holder.Pid))
}

func parseIDMap(text string) (ranges []syscall.SysProcIDMap, err error) {
	for part := range strings.SplitSeq(text, ",") {
		var container, host, size uint32
		if _, err := fmt.Sscanf(part+"\n", "%d:%d:%d\n", &container, &host, &size); err != nil {
			return nil, fmt.Errorf("uidmap and gidmap must both be CONTAINER:HOST:SIZE, and not %q: %w", part, errdefs.ErrInvalidArgument)
		}
		ranges = append(ranges, syscall.SysProcIDMap{ContainerID: int(container), HostID: int(host), Size: int(size)})
	}
	return ranges, nil
}
