package fileserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Export describes a host folder or file to share.
type Export = passthrough.Export

// Budget limits what a container may write.
type Budget = passthrough.Budget

// Client changes a server's exports. It needs CAP_SYS_ADMIN, and resolves
// sources in its own mount namespace. It is safe for concurrent use.
type Client struct {
	mu   sync.Mutex
	conn *net.UnixConn
	// trees holds the writable mount trees that this client made, for Seal.
	trees map[fileshare.ExportID]int
}

// NewClient takes over a connection to the control socket.
func NewClient(conn *net.UnixConn) *Client {
	return &Client{conn: conn, trees: map[fileshare.ExportID]int{}}
}

// Add shares e.Source until e.Owner is released.
func (c *Client) Add(ctx context.Context, e Export) (fileshare.Mount, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	tree, err := cloneTree(e)
	if err != nil {
		return fileshare.Mount{}, fmt.Errorf("share %s: %w", e.Source, err)
	}
	resp, err := c.call(ctx, request{Add: &e}, tree)
	if _, known := c.trees[resp.Mount.ID]; err != nil || known || resp.Shared || e.ReadOnly {
		_ = unix.Close(tree)
	} else {
		c.trees[resp.Mount.ID] = tree
	}
	if err != nil {
		return fileshare.Mount{}, fmt.Errorf("share %s: %w", e.Source, err)
	}
	return resp.Mount, nil
}

// cloneTree makes a mount of the source that is attached nowhere, so that no
// path leads out of it.
func cloneTree(e Export) (int, error) {
	flags := uint(unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC)
	if e.Recursive {
		flags |= unix.AT_RECURSIVE
	}
	tree, err := unix.OpenTree(unix.AT_FDCWD, e.Source, flags)
	if err != nil {
		return -1, err
	}
	attr := unix.MountAttr{
		Attr_set:    unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC | unix.MOUNT_ATTR_NOSYMFOLLOW,
		Propagation: unix.MS_PRIVATE,
	}
	if e.ReadOnly {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr); err != nil {
		_ = unix.Close(tree)
		return -1, fmt.Errorf("restrict its mount (this takes Linux 5.14 or later): %w", err)
	}
	return tree, nil
}

// Seal makes a writable export that this client added read-only on the host.
func (c *Client) Seal(ctx context.Context, id fileshare.ExportID) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	tree, ok := c.trees[id]
	if !ok {
		return fmt.Errorf("seal export %d: this client did not add it as a writable export of its own", id)
	}
	// The server goes first: a mount with files open for writing cannot change.
	_, err := c.call(ctx, request{Seal: id}, -1)
	if err == nil {
		err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	}
	if err != nil {
		return fmt.Errorf("seal export %d: %w", id, err)
	}
	return nil
}

// Release ends owner's claim on its exports. Those with no other owner go.
func (c *Client) Release(ctx context.Context, owner string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, err := c.call(ctx, request{Release: owner}, -1); err != nil {
		return fmt.Errorf("release the shared files of %s: %w", owner, err)
	}
	return nil
}

// Close ends the connection. The exports stay.
func (c *Client) Close() error {
	err := c.conn.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, tree := range c.trees {
		_ = unix.Close(tree)
	}
	clear(c.trees)
	return err
}

func (c *Client) call(ctx context.Context, req request, fd int) (response, error) {
	// A call that is cut short leaves the connection out of step.
	defer context.AfterFunc(ctx, func() { _ = c.conn.Close() })()
	var resp response
	err := send(c.conn, req, fd)
	if err == nil {
		if resp, fd, err = receive[response](c.conn); err == nil && fd >= 0 {
			_ = unix.Close(fd)
		}
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return response{}, fmt.Errorf("the file server did not answer: %w", ctx.Err())
	case err != nil:
		return response{}, fmt.Errorf("the file server did not answer: %w", err)
	case resp.Error != "":
		return response{}, errors.New(resp.Error)
	}
	return resp, nil
}
