package share

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Flush returns when all data written so far is on the host. Only shared
// mappings can hold any: write(2) returns after the host's has.
func (r *Relay) Flush(ctx context.Context) error {
	result := make(chan error, 1)
	go func() { result <- r.flush(ctx) }() // system calls ignore ctx
	var err error
	select {
	case err = <-result:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		return fmt.Errorf("write shared files back to the host: %w", err)
	}
	return nil
}

func (r *Relay) flush(ctx context.Context) error {
	// On FUSE, syncfs starts the write-back and does not wait for it. The second
	// call collects the errors that came of the first.
	roots := r.writable()
	return errors.Join(syncAll(roots), r.settle(ctx), syncAll(roots))
}

// writeBack starts on an export's dirty pages, unless the last time is not over.
func (r *Relay) writeBack(id fileshare.ExportID) {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	m := r.mounts[id]
	if m == nil || m.writingBack.Swap(true) {
		return
	}
	go func() {
		defer m.writingBack.Store(false)
		// A descriptor of its own leaves the errors for Flush to collect.
		if root, err := unix.Open(control.MountPoint(id), unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
			_, _ = unix.Syncfs(root), unix.Close(root)
		}
	}()
}

func (r *Relay) writable() (roots []*os.File) {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	for _, m := range r.mounts {
		select {
		case <-m.opened:
			if m.root != nil {
				roots = append(roots, m.root)
			}
		default:
		}
	}
	return roots
}

func syncAll(roots []*os.File) (err error) {
	for _, root := range roots {
		conn, _ := root.SyscallConn() // it fails only for a nil file
		// Control fails for an export that was unmounted, along with its container.
		_ = conn.Control(func(fd uintptr) { err = errors.Join(err, unix.Syncfs(int(fd))) })
	}
	return err
}

// settle waits for write-backs. The kernel issues a limited number at a time,
// so they are done only when a round trip to the host brings out no more.
func (r *Relay) settle(ctx context.Context) error {
	for previous := r.settled.Load(); ; {
		count, err := r.call(ctx, control.Flush)
		if err != nil {
			return err
		}
		if count == previous {
			r.settled.Store(count)
			return nil
		}
		previous = count
	}
}
