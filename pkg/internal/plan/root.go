package plan

import (
	"errors"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/profile"
)

// termLayer is there if a guest under a profile writes to its root on the host.
const termLayer checkpoint.Term = "host.rootLayer"

// confineRoot leaves the root writable only if it is an engine's layer, where the
// engine's own commands look for the changes. Any other gets an overlay in the guest.
func (p *Plan) confineRoot(in Input, disk profile.Disk) error {
	direct := !disk.DiscardRoot && in.Host.IsEngineLayer(in.Dir, p.Root)
	const unseen = "its root's changes stay in the guest, where the engine's cp, diff and commit do not see them"
	switch {
	case in.Checkpoint != nil && in.Checkpoint.Terms[termLayer] != "":
		if !direct {
			return errors.New("the saved container wrote to its engine's layer, and this one may not change its root; " +
				"restore it with the engine, and without the annotation " + annotationRoot)
		}
	case direct && in.Checkpoint != nil:
		direct, p.Notes = false, append(p.Notes, "the saved container had an overlay, so "+unseen)
	case direct && in.Pod.OlderGuest:
		direct, p.Notes = false, append(p.Notes, "its sandbox is of an older csbx, so "+unseen)
	}
	if in.Pod.OlderGuest {
		p.Notes = append(p.Notes, "its sandbox is of an older csbx, whose profiles let a file in a mount become setuid; restart the sandbox")
	}
	if direct {
		checkpoint.Set(p.Terms, termLayer, true)
	} else {
		p.ReadOnlyRoot, p.SealRoot = true, false
	}
	return nil
}
