package passthrough

import (
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// restoration is a server's way from a saved table to a guest that can go on.
type restoration struct {
	saved.Table
	// mismatches are the files that are not as they were. That is harmless, unless
	// the guest turns out to be using one.
	mismatches []mismatch
}

type mismatch struct {
	node    *node
	path    string
	missing bool
}

var errNotRestoring = errors.New("the file server has no saved table")

// Expect takes the table from [Server.Save], for a server that has no exports yet.
func (s *Server) Expect(from io.Reader) error {
	table, err := saved.Read(from)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.exports) > 0 {
		return errors.New("the file server is in use already")
	}
	s.restoring, s.lastExport = &restoration{Table: table}, table.LastExport
	for _, e := range table.Exports {
		s.revision = min(s.revision, e.Revision)
	}
	return nil
}

// findSaved gives a fresh tree what the guest knows it by, and returns the id of its
// export. It returns the tree too, if that has been added under another name. It
// needs the server's lock.
func (s *Server) findSaved(spec Export, fresh *tree) (*tree, fileshare.ExportID, error) {
	for _, x := range s.restoring.Exports {
		for _, record := range x.Trees {
			if _, ok := record.Mounts[spec.Name]; !ok {
				continue
			}
			t := s.trees[record.ID]
			if t != nil && t.key != fresh.key {
				return nil, 0, errOneSource(t.path, spec.Path)
			}
			fresh.id, fresh.virtualPath = record.ID, record.VirtualPath
			return t, x.ID, nil
		}
	}
	return nil, 0, fmt.Errorf("the saved container had no mount on %s", quote(spec.Path))
}

func errOneSource(first, second string) error {
	return fmt.Errorf("the saved container had one source on both %s and %s", quote(first), quote(second))
}

// Restore finds the files of the table again by their names, and queues the
// notices that bring the guest's caches up to date.
func (s *Server) Restore(mountPoints []string) error {
	r, exports, err := s.claimed()
	if err != nil {
		return err
	}
	points := map[string]bool{}
	for _, point := range mountPoints {
		for at := path.Join("/", point); at != "/"; at = path.Dir(at) {
			points[at] = true
		}
	}
	for i, e := range exports {
		mismatches, err := e.restore(&r.Exports[i], points)
		if err != nil {
			return err
		}
		r.mismatches = append(r.mismatches, mismatches...)
	}
	r.Exports = nil
	return nil
}

// claimed returns the export for each of the table's, and charges the budget
// with what was spent.
func (s *Server) claimed() (r *restoration, exports []*export, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r = s.restoring; r == nil {
		return nil, nil, errNotRestoring
	}
	for _, record := range r.Exports {
		for _, t := range record.Trees {
			if s.trees[t.ID] == nil {
				return nil, nil, fmt.Errorf("the saved container had a mount on %s, and this one has none", quote(t.Path()))
			}
		}
		exports = append(exports, s.trees[record.Trees[0].ID].export)
	}
	for _, a := range s.accounts {
		a.Load(r.Account)
	}
	return r, exports, nil
}

// Conclude fails if the guest has kept a file that is in doubt, though it has
// been told to forget all that it is not using.
func (s *Server) Conclude() error {
	s.mu.Lock()
	r := s.restoring
	s.restoring = nil
	s.mu.Unlock()
	if r == nil {
		return errNotRestoring
	}
	for _, d := range r.mismatches {
		if !d.inUse() {
			continue
		}
		what := "has changed since the checkpoint"
		if d.missing {
			what = "is missing"
		}
		return fmt.Errorf("%s %s, and the saved container has it open; put it back as it was", quote(d.path), what)
	}
	return nil
}

func (d mismatch) inUse() bool {
	n, e := d.node, d.node.export
	e.mu.Lock()
	defer e.mu.Unlock()
	// Where opens are seen, what is held without a handle is
	// a mount or a working directory, which only has to be there.
	return e.knows(n) && (n.handles > 0 || n.lookups > 0 && (d.missing || !e.seesOpens()))
}
