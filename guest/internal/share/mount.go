package share

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

type mount struct {
	users       int
	writingBack atomic.Bool
	// changed says that the host has changes that no round of the replayer has begun on.
	changed, replaying bool
	// overlays are the paths of those that lie on it.
	overlays []string
	// root is for Flush, which must not wait to open it if the export hangs. It is
	// nil until opened is closed, and stays so for one that cannot be written.
	root   *os.File
	opened chan struct{}
}

// Mount gives a shared directory or file a mount of its own, for [Relay.Unmount] to remove.
func (r *Relay) Mount(m fileshare.Mount) (Tree, error) {
	if err := r.use(m); err != nil {
		return "", fmt.Errorf("mount export %d: %w", m.Export, err)
	}
	tree, err := bindSource(m)
	if err != nil {
		return "", errors.Join(fmt.Errorf("mount %q of export %d: %w", m.Source, m.Export, err), r.leave(m.Export))
	}
	return tree, nil
}

// bindSource looks the path up just once, since a directory that is also within
// another source would move between its two places at each lookup.
func bindSource(m fileshare.Mount) (Tree, error) {
	root, err := unix.Open(control.MountPoint(m.Export), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	defer unix.Close(root)
	source, err := openBeneath(root, m.Source)
	if err != nil {
		return "", err
	}
	defer unix.Close(source)
	var flags uint64
	if m.ReadOnly {
		flags = unix.MOUNT_ATTR_RDONLY
	}
	return newTree(source, m.Type == unix.S_IFDIR, flags)
}

// use mounts an export, or counts one more user of it. It does not wait for the host.
func (r *Relay) use(m fileshare.Mount) error {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	if path := control.MountPoint(m.Export); r.mounts[m.Export] == nil {
		if err := r.mount(m, path); err != nil {
			_ = os.Remove(path)
			return err
		}
		r.mounts[m.Export] = newMount(m, path)
	}
	r.mounts[m.Export].users++
	return nil
}

func newMount(export fileshare.Mount, path string) *mount {
	m := &mount{opened: make(chan struct{})}
	go func() {
		defer close(m.opened)
		if !export.Overlaid {
			// If this fails, so does every other use of the mount.
			m.root, _ = os.Open(path)
		}
	}()
	return m
}

func (r *Relay) mount(m fileshare.Mount, path string) error {
	// Others may search the directory: a container's root user can be any uid.
	if err := os.MkdirAll(control.Dir, 0o711); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o700); err != nil {
		return err
	}
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/fuse: %w", err)
	}
	defer unix.Close(device)

	// A device node in an image would name one of the guest's own devices.
	flags := uintptr(unix.MS_NODEV)
	if m.Overlaid {
		flags |= unix.MS_RDONLY
	}
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,allow_other,default_permissions", device, unix.S_IFDIR)
	if err := unix.Mount("csbx", path, "fuse.csbx", flags, options); err != nil {
		return err
	}
	widenReadahead(path)
	if err := control.Send(r.socket, control.Message{Op: control.Mount, Export: m.Export}, device); err != nil {
		_ = unix.Unmount(path, unix.MNT_DETACH)
		return fmt.Errorf("%w: %w", errRelayGone, err)
	}
	return nil
}

// widenReadahead lifts the kernel's 128 KiB ceiling, so that the server's
// answer to FUSE_INIT decides. Only speed depends on it.
func widenReadahead(path string) {
	var st unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, 0, &st) == nil {
		_ = os.WriteFile(fmt.Sprintf("/sys/class/bdi/%d:%d/read_ahead_kb", st.Dev_major, st.Dev_minor), []byte("16384"), 0)
	}
}

// Unmount undoes one Mount. An export's last one ends the connection, for any bind
// mounts that remain too, so call Flush first.
func (r *Relay) Unmount(m fileshare.Mount, tree Tree) error {
	return errors.Join(tree.Remove(), r.leave(m.Export))
}

func (r *Relay) leave(id fileshare.ExportID) error {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	m := r.mounts[id]
	if m == nil {
		return fmt.Errorf("unmount export %d: it is not mounted", id)
	}
	if m.users--; m.users > 0 {
		return nil
	}
	delete(r.mounts, id)
	go func() {
		if <-m.opened; m.root != nil {
			_ = m.root.Close()
		}
	}()
	path := control.MountPoint(id)
	err := errors.Join(
		unix.Unmount(path, unix.MNT_DETACH),
		os.Remove(path),
		control.Send(r.socket, control.Message{Op: control.Unmount, Export: id}))
	if err != nil {
		return fmt.Errorf("unmount export %d: %w", id, err)
	}
	return nil
}
