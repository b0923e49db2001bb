package passthrough

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// The kernel's own limits on a name, and on a value or list.
const (
	maxXattrName = 255
	maxXattrSize = 64 << 10
)

const accessACL, defaultACL = "system.posix_acl_access", "system.posix_acl_default"

var aclNames = []string{accessACL, defaultACL}

func hasDefaultACL(path string) bool {
	_, err := unix.Getxattr(path, defaultACL, nil)
	return err == nil
}

// sharedXattr is the allow-list. The rest could steer the host: trusted.* and
// user.overlay.* its overlays, and security.* its security modules.
func sharedXattr(name string) bool {
	if name == capabilities || slices.Contains(aclNames, name) {
		return true
	}
	return strings.HasPrefix(name, "user.") &&
		!strings.HasPrefix(name, "user.overlay.") && !strings.HasPrefix(name, "user.fuseoverlayfs.")
}

// xattrTarget consumes an attribute's name, and fails with refusal if it is not
// on the allow-list.
func xattrTarget(r *request, refusal unix.Errno) (path, name string, err error) {
	if name, err = r.Body.Text(maxXattrName); err != nil {
		return "", "", err
	}
	if !sharedXattr(name) {
		return "", "", refusal
	}
	if err = r.node.checkPublic(unix.S_IROTH); err != nil && !slices.Contains(aclNames, name) {
		return "", "", refusal
	}
	path, err = r.node.path()
	return path, name, err
}

func (e *export) getxattr(r *request, in fuse.Count) error {
	path, name, err := xattrTarget(r, unix.ENODATA)
	if err != nil {
		return err
	}
	r.node.attrsCached = true // the guest caches ACLs
	get := func(b []byte) (int, error) {
		size, err := unix.Getxattr(path, name, b)
		if err == unix.EOPNOTSUPP && slices.Contains(aclNames, name) {
			err = unix.ENODATA // or the guest's kernel would fail the access that it is checking
		}
		return size, err
	}
	if in.N > 0 {
		return e.replyWith(int(min(in.N, maxXattrSize)), get)
	}
	size, err := get(nil)
	if err != nil {
		return err
	}
	return reply(e, fuse.Count{N: uint32(size)})
}

func (e *export) listxattr(r *request, in fuse.Count) error {
	path, err := r.node.path()
	if err != nil {
		return err
	}
	start := len(e.out)
	if err := e.replyWith(maxXattrSize, func(b []byte) (int, error) { return unix.Listxattr(path, b) }); err != nil {
		return err
	}
	all := string(e.out[start:])
	e.out = e.out[:start]
	for name := range strings.SplitSeq(all, "\x00") {
		if sharedXattr(name) {
			e.out = append(append(e.out, name...), 0)
		}
	}
	if len(e.out) == start && r.node.handles > 0 {
		r.forecast(r.node, fileshare.AnswerNoXattrs, nil) // cp asks again, and then for the ACL.
	}
	switch size := uint32(len(e.out) - start); {
	case in.N == 0:
		e.out = e.out[:start]
		return reply(e, fuse.Count{N: size})
	case size > in.N:
		return unix.ERANGE
	}
	return nil
}

func (e *export) setxattr(r *request, in fuse.SetxattrIn) error {
	path, name, err := xattrTarget(r, unix.EOPNOTSUPP)
	if err != nil {
		return err
	}
	if int(in.Size) != len(r.Body) || in.Size > maxXattrSize {
		return unix.EINVAL
	}
	if name == capabilities && e.noSetuid.Load() {
		return nil
	}
	set := func() error { return unix.Setxattr(path, name, r.Body, int(in.Flags)) }
	return r.changeXattr(path, name, budget.XattrCost(name, len(r.Body)), func() error {
		if in.ExtFlags&fuse.XattrKillSetgid != 0 {
			return set()
		}
		return r.node.asMember(set)
	})
}

func (e *export) removexattr(r *request) error {
	path, name, err := xattrTarget(r, unix.EOPNOTSUPP)
	if err != nil {
		return err
	}
	return r.changeXattr(path, name, 0, func() error { return unix.Removexattr(path, name) })
}

// changeXattr runs a change after which the attribute costs at most that much. Not every
// file system counts attributes among a file's blocks.
func (r *request) changeXattr(path, name string, cost int64, change func() error) error {
	n, account := r.node, r.node.payer()
	n.maker = 0
	var before int64
	if account != nil {
		before = xattrCost(path, name)
	}
	growth := func(*unix.Statx_t) budget.Usage { return budget.Usage{Other: max(cost-before, 0)} }
	err := r.paying(growth, func() error {
		if name == accessACL {
			if err := n.disarm(); err != nil {
				return err
			}
		}
		return change()
	}, n)
	if err != nil {
		return err
	}
	if account != nil {
		if grown := xattrCost(path, name) - before; grown > 0 || account.Holds(n.billed()) {
			account.Add(n.billed(), budget.Usage{Other: grown})
		}
		r.pace(account, cost, 0)
	}
	_, err = n.settle(false)
	return err
}

// xattrCost is zero for an attribute that the file lacks.
func xattrCost(path, name string) int64 {
	size, err := unix.Getxattr(path, name, nil)
	if err != nil {
		return 0
	}
	return budget.XattrCost(name, size)
}
