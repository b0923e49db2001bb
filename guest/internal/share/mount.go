package share

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

type mount struct {
	users int
	// unlock is nil but for a read-only export. It lets the actor's calls through.
	unlock func() error
	// changed says that the host has changes that no round of the actor has begun on.
	changed, acting bool
	// overlays are the paths of those that lie on it.
	overlays []string
	// root is for Flush, which must not wait to open it if the export hangs. It is
	// nil until opened is closed, and stays so for one that cannot be written.
	root   *os.File
	opened chan struct{}
}

// Mount mounts an export, or counts one more user of it, and returns its path.
// It does not wait for the host.
func (r *Relay) Mount(m fileshare.Mount) (path string, err error) {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	path = control.MountPoint(m.ID)
	if r.mounts[m.ID] == nil {
		if err := r.mount(m, path); err != nil {
			_ = os.Remove(path)
			return "", fmt.Errorf("mount export %d: %w", m.ID, err)
		}
		r.mounts[m.ID] = newMount(m, path)
	}
	r.mounts[m.ID].users++
	return path + "/" + fileshare.TopName, nil
}

func newMount(export fileshare.Mount, path string) *mount {
	m := &mount{opened: make(chan struct{})}
	if export.ReadOnly {
		m.unlock = sync.OnceValue(func() error { return makeWritable(path) })
	}
	go func() {
		defer close(m.opened)
		if !export.ReadOnly {
			// If this fails, so does every other use of the mount.
			m.root, _ = os.Open(path)
		}
	}()
	return m
}

func (r *Relay) mount(m fileshare.Mount, path string) error {
	// Others may search the folder: a container's root user can be any uid.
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
	if m.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,allow_other,default_permissions", device, unix.S_IFDIR)
	if err := unix.Mount("csbx", path, "fuse.csbx", flags, options); err != nil {
		return err
	}
	widenReadahead(path)
	if err := control.Send(r.socket, control.Message{Op: control.Mount, Export: m.ID}, device); err != nil {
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

// Unmount undoes one Mount. The last one ends the connection, for any bind
// mounts that remain too, so call Flush first.
func (r *Relay) Unmount(id fileshare.ExportID) error {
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
