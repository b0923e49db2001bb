package passthrough

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
)

// refunds give back what was paid for a file once its blocks are free. That is when it has
// no name, and the server has no descriptor of it in any export of the file system.
type refunds struct {
	// descriptors counts those of each file.
	descriptors map[budget.File]int32
	// unlinked has the files that wait for their last one to be closed.
	unlinked map[budget.File]*node
}

func newRefunds() refunds {
	return refunds{descriptors: map[budget.File]int32{}, unlinked: map[budget.File]*node{}}
}

// countDescriptors follows the opening or closing of the node's descriptors.
func (n *node) countDescriptors(change int32) {
	f, refunds := n.billed(), &n.export.refunds
	n.descriptors += change
	if refunds.descriptors[f] += change; refunds.descriptors[f] == 0 {
		delete(refunds.descriptors, f)
		if gone := refunds.unlinked[f]; gone != nil {
			gone.unlinked()
		}
	}
}

// setIdentity is for a file that overlayfs has given a new one.
func (n *node) setIdentity(id identity) {
	if id == n.identity {
		return
	}
	open := n.descriptors
	n.unindex()
	n.countDescriptors(-open)
	n.identity = id
	n.countDescriptors(open)
}

// noteLinks acts on a file's count of links. One that was made with no name can still get one.
func (n *node) noteLinks(st *unix.Statx_t) {
	if st.Nlink == 0 {
		n.unlinked()
	} else if n.kind != unix.S_IFDIR {
		delete(n.export.refunds.unlinked, n.billed())
	}
}

// unlinked follows the loss of a file's last name.
func (n *node) unlinked() {
	f, refunds, account := n.billed(), &n.export.refunds, n.payer()
	switch {
	case account == nil:
	case refunds.descriptors[f] == 0:
		delete(refunds.unlinked, f)
		account.Free(f)
	case account.Holds(f):
		refunds.unlinked[f] = n
	}
}

// nameRemoved follows the guest's removal of one of the node's names. n may be nil.
func (n *node) nameRemoved() {
	if n == nil || n.file == nil {
		return
	}
	links := n.nlink
	n.refresh()
	switch account := n.payer(); {
	case n.kind == unix.S_IFDIR:
		n.unlinked() // On overlayfs its count of links need not say so.
	case account != nil && n.nlink > 0 && n.nlink < links && account.Holds(n.billed()):
		account.Add(n.billed(), budget.Usage{Other: -budget.BlockSize})
	}
}

// reclaim closes the removed files that the guest does not have open, but for those that the request is
// using. The guest is about to forget them, but that can come after a request that needs their room.
func (w *worker) reclaim(inUse []*node) {
	for _, n := range w.refunds.unlinked {
		if n.kind == unix.S_IFREG && n.handles == 0 && n.tops == 0 && !slices.Contains(inUse, n) {
			n.file.close()
		}
	}
}
