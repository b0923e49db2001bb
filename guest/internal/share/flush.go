package share

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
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
	roots, openErr := r.openWritable()
	defer func() {
		for _, fd := range roots {
			_ = unix.Close(fd)
		}
	}()
	// On FUSE, syncfs starts the write-back and does not wait for it. The second
	// call collects the errors that came of the first.
	return errors.Join(openErr, syncAll(roots), r.settle(ctx), syncAll(roots))
}

func (r *Relay) openWritable() (roots []int, err error) {
	var paths []string
	r.mountsMu.Lock()
	for id, m := range r.mounts {
		if !m.ReadOnly && (m.Type == unix.S_IFDIR || m.Type == unix.S_IFREG) {
			paths = append(paths, control.MountPoint(id))
		}
	}
	r.mountsMu.Unlock()

	for _, path := range paths {
		fd, openErr := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		switch openErr {
		case nil:
			roots = append(roots, fd)
		case unix.ENOENT, unix.ESTALE, unix.ENOTCONN, unix.ECONNABORTED:
			// The export was unmounted or released, along with its container. If
			// it is the relay that has gone, settle says so.
		default:
			err = errors.Join(err, fmt.Errorf("open %s: %w", path, openErr))
		}
	}
	return roots, err
}

func syncAll(roots []int) (err error) {
	for _, fd := range roots {
		err = errors.Join(err, unix.Syncfs(fd))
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
