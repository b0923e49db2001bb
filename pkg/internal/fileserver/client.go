package fileserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Export describes a host directory or file to share.
type Export = passthrough.Export

// Budget limits what a container may write.
type Budget = budget.Budget

// Shared is what the guest needs to mount a source.
type Shared struct {
	fileshare.Mount
	// Below lists the mounts below a recursive source, parents first.
	Below []fileshare.Submount
	// Hidden names those that show as empty instead, each with the reason.
	Hidden []string
}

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

// Add shares e.Source until e.Owner is released. Each mount in it is an export.
func (c *Client) Add(ctx context.Context, e Export) (Shared, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var shared Shared
	var source survey
	defer source.close()
	if err := source.read(e); err != nil {
		return Shared{}, fmt.Errorf("share %s: %w", e.Source, err)
	}
	for _, p := range source.parts {
		each := e
		each.Source, each.ReadOnly = filepath.Join(e.Source, p.path), e.ReadOnly || p.flags&unix.ST_RDONLY != 0 && p.path != ""
		each.Overlaid = e.Root && e.ReadOnly
		if p.path != "" {
			each.Path, each.Name = filepath.Join(e.Path, p.path), e.Name+"\x00"+p.path
			each.NoSetuid = e.NoSetuid || e.Root && e.Budget != nil // What is mounted in a layer is no part of it.
		}
		if p.reason != nil {
			shared.Hidden = append(shared.Hidden, fmt.Sprintf("%q (%v)", each.Source, p.reason))
			continue
		}
		m, err := c.addPart(ctx, each, p, source.table)
		switch {
		case err != nil:
			return Shared{}, fmt.Errorf("share %s: %w", each.Source, err)
		case p.path == "":
			shared.Mount = m
		default:
			shared.Below = append(shared.Below, fileshare.Submount{
				Mount: m, Path: p.path, NoExec: p.flags&unix.ST_NOEXEC != 0, NoSetuid: p.flags&unix.ST_NOSUID != 0,
			})
		}
	}
	return shared, nil
}

func (c *Client) addPart(ctx context.Context, e Export, p *part, table *os.File) (fileshare.Mount, error) {
	tree, err := cloneTree(p, e.ReadOnly)
	if err != nil {
		return fileshare.Mount{}, err
	}
	fds := []int{tree}
	if table != nil && !e.ReadOnly {
		fds = append(fds, int(table.Fd()))
	}
	layout := passthrough.Tree{Origin: p.origin, MountPoints: p.covers, Layer: e.Root && e.Budget != nil && !e.ReadOnly && p.path == ""}
	resp, err := c.call(ctx, request{Add: &e, Tree: layout}, fds...)
	if err == nil && layout.Layer {
		err = c.countLayer(ctx, resp.Mount.ID, p)
	}
	if _, known := c.trees[resp.Mount.ID]; err != nil || known || resp.Shared || e.ReadOnly {
		closeAll(tree)
	} else {
		c.trees[resp.Mount.ID] = tree
	}
	return resp.Mount, err
}

func (c *Client) countLayer(ctx context.Context, id fileshare.ExportID, p *part) error {
	upper, err := p.cloneUpper()
	if upper >= 0 {
		defer closeAll(upper)
		_, err = c.call(ctx, request{Count: id}, upper)
	}
	return err
}

// Seal makes a writable source that this client added read-only on the host.
func (c *Client) Seal(ctx context.Context, source Shared) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.seal(ctx, source.ID)
	for _, m := range source.Below {
		if err == nil && !m.ReadOnly {
			err = c.seal(ctx, m.ID)
		}
	}
	return err
}

func (c *Client) seal(ctx context.Context, id fileshare.ExportID) error {
	tree, ok := c.trees[id]
	if !ok {
		return fmt.Errorf("seal export %d: this client did not add it as a writable export of its own", id)
	}
	// The server goes first: a mount with files open for writing cannot change.
	_, err := c.call(ctx, request{Seal: id})
	if err == nil {
		err = restrict(tree, true)
	}
	if err != nil {
		return fmt.Errorf("seal export %d: %w", id, err)
	}
	return nil
}

// Release ends owner's claim on its exports. Those with no other owner go.
func (c *Client) Release(ctx context.Context, owner string) error {
	if err := c.order(ctx, request{Release: owner}); err != nil {
		return fmt.Errorf("release the shared files of %s: %w", owner, err)
	}
	return nil
}

// Save writes what a detached guest holds of owner's exports to a file. It
// refuses by name what another server could not give back.
func (c *Client) Save(ctx context.Context, owner string, table *os.File) error {
	return c.order(ctx, request{Save: owner}, int(table.Fd()))
}

// Expect gives a new server a table from [Client.Save]. The same exports must then
// be added, though from any sources, before [Client.Restore].
func (c *Client) Expect(ctx context.Context, table *os.File) error {
	return c.order(ctx, request{Expect: true}, int(table.Fd()))
}

// Restore looks the table's files up again by name. It makes those of the
// container's mount points that are missing.
func (c *Client) Restore(ctx context.Context, mountPoints []string) error {
	return c.order(ctx, request{Restore: &restore{MountPoints: mountPoints}})
}

// Conclude follows once the guest has caught up. It fails if the guest is using a
// file that is not as it was saved.
func (c *Client) Conclude(ctx context.Context) error { return c.order(ctx, request{Conclude: true}) }

func (c *Client) order(ctx context.Context, req request, fds ...int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := c.call(ctx, req, fds...)
	return err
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

func (c *Client) call(ctx context.Context, req request, fds ...int) (response, error) {
	// A call that is cut short leaves the connection out of step.
	defer context.AfterFunc(ctx, func() { _ = c.conn.Close() })()
	var resp response
	err := helper.Send(c.conn, req, fds...)
	if err == nil {
		resp, fds, err = helper.Receive[response](c.conn, maxControlMessage)
		closeAll(fds...)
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
