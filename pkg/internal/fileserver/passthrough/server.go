// Package passthrough answers an untrusted guest's FUSE requests from host
// descriptors, and tells the guest when what it has cached changes.
//
// The router queues each request for the worker of its export's file system. A worker
// answers one at a time, so a file system that hangs holds up no other. The way of a
// request is worker.handle, worker.handleRequest, and a handler from the table operations.
package passthrough

import (
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/budget"
	"github.com/csbx/csbx/pkg/internal/fileserver/mountpoint"
	"github.com/csbx/csbx/pkg/internal/fileserver/retry"
	"github.com/csbx/csbx/pkg/internal/fileserver/router"
	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// Server serves the exports of one sandbox.
type Server struct {
	fdDir   string
	limits  Limits
	used    usage
	router  *router.Router
	mounts  mountpoint.Table
	retries retry.Record[place]
	notes   notes
	// shrink gives memory back to the host, once for all workers that have gone idle.
	shrink *time.Timer

	// mu guards what follows, and the claims on each tree. It is never held
	// while waiting for the guest or for a file system.
	mu         sync.Mutex
	exports    map[fileshare.ExportID]*export
	trees      map[fileshare.ExportID]*tree
	lastExport fileshare.ExportID
	accounts   map[string]*budget.Account
	// workers are keyed by device. The one for noDevice refuses unknown exports.
	workers map[uint64]*worker
	// revision is the guest's, which is older if it was restored.
	revision saved.Revision
	// restoring is nil but between Expect and Conclude.
	restoring *restoration
}

const noDevice = 0

// New returns a server with no exports. fdDir is the path of /proc/self/fd, and log
// takes the lines that a user should see.
// The server clears the process's umask.
func New(fdDir string, limits Limits, log func(line string)) *Server {
	unix.Umask(0)
	r, unrouted := router.New()
	s := &Server{
		router:   r,
		fdDir:    fdDir,
		revision: saved.CurrentRevision,
		limits:   limits,
		notes:    notes{log: log, said: map[string]bool{}},
		exports:  map[fileshare.ExportID]*export{},
		trees:    map[fileshare.ExportID]*tree{},
		accounts: map[string]*budget.Account{},
		workers:  map[uint64]*worker{},
	}
	s.shrink = time.AfterFunc(time.Hour, func() {
		runtime.GC() // a pool empties only at the second collection
		debug.FreeOSMemory()
	})
	s.shrink.Stop()
	s.workers[noDevice] = s.startWorker(unrouted)
	return s
}

// Serve answers the guest until it closes the stream, breaks the framing or
// detaches. After [router.ErrDetached] the workers stand still, [Server.Save] can be
// called, and so can Serve again.
func (s *Server) Serve(stream int) error { return s.router.Serve(stream) }

// FollowMounts takes over an open mountinfo file, and keeps the guest from
// removing the mount points that it lists, now or later.
func (s *Server) FollowMounts(fd int) { s.mounts.Follow(fd) }

// closeFD is for descriptors whose closing has nothing to report: writes are
// not buffered, and fsync has returned their errors to whoever asked.
func closeFD(fd int) { _ = unix.Close(fd) }
