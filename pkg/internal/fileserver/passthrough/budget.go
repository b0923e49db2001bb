package passthrough

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

func (s *Server) openAccount(owner string, b budget.Budget) error {
	if b.Bytes < 0 || b.BytesPerSecond < 0 {
		return errors.New("a write budget cannot be negative")
	}
	if s.accounts[owner] == nil {
		s.accounts[owner] = &budget.Account{Budget: b}
	}
	if s.accounts[owner].Budget != b {
		return errors.New("a container's writable mounts must all have the same write budget")
	}
	return nil
}

// choosePayer needs the server's lock.
func (s *Server) choosePayer(t *tree) {
	if t.key.budgeted {
		t.payer.Store(s.accounts[t.claims[0].owner])
	}
}

// paying runs change if the budget covers cost, and tells the guest if it does not.
func (r *request) paying(cost int64, change func() error) error {
	t := r.node.tree
	report, err := t.payer.Load().Spend(cost, r.PID, change)
	if report {
		pid := binary.LittleEndian.AppendUint32(nil, r.PID)
		t.export.notices = fileshare.Frame{Kind: fileshare.KindFull, Export: t.id, Payload: pid}.Append(t.export.notices)
		// The reply follows the report, so that the process cannot exit first.
		r.due = time.Now()
	}
	return err
}
