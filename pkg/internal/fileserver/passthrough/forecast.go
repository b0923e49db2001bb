package passthrough

import (
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/saved"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// A forecast is a cache in the relay, which is kept true as the kernel's is: the host's
// changes raise notices. See [fileshare.Forecast].

func (e *export) addForecast(f fileshare.Forecast) {
	if e.revision >= saved.ForecastRevision {
		start := len(e.forecasts)
		e.forecasts = fuse.Append(append(e.forecasts, make([]byte, fileshare.HeaderSize)...), f)
		fileshare.PutHeader(e.forecasts[start:], fileshare.KindForecast, e.id)
	}
}

// mayForecast holds if a thread waits for the reply, and the server will hear of changes to the node.
func (r *request) mayForecast(n *node) bool {
	return !r.answered && r.PID != 0 && n.watchID != 0 && n.reliable()
}

// forecast is for a node whose state is st. With nil, the answers must need none.
func (r *request) forecast(n *node, allows fileshare.Answers, st *unix.Statx_t) {
	if !r.mayForecast(n) {
		return
	}
	f := fileshare.Forecast{Node: n.id, Thread: r.PID, Allows: allows}
	if n.attrsCached = true; st != nil {
		f.Attr.Attr = n.attr(st)
		f.Attr.Seconds, f.Attr.Nsec = split(n.timeout())
	}
	n.export.addForecast(f)
}

// endForecasts precedes a request that changes more than its own node, or does so with no lock
// in the guest that would keep it from passing a forecast on its way.
func (e *export) endForecasts(r *request) {
	switch r.Opcode {
	case fuse.OpLink, fuse.OpUnlink, fuse.OpRmdir, fuse.OpRename, fuse.OpRename2, fuse.OpSetxattr, fuse.OpRemovexattr:
		e.addForecast(fileshare.Forecast{})
	case fuse.OpWrite:
		if r.PID == 0 && r.node.maker != 0 { // The kernel is writing a mapping back.
			e.addForecast(fileshare.Forecast{})
		}
	case fuse.OpSetattr:
		if r.node.kind == unix.S_IFREG && r.node.maker == 0 { // It may have passed a read, which holds no lock.
			e.addForecast(fileshare.Forecast{})
		}
	}
}

// forecastDir follows a change of a directory's names.
func (r *request) forecastDir(dir *node) {
	st, err := dir.stat()
	if err != nil || !r.mayHave(&st, unix.R_OK) {
		return
	}
	allows := fileshare.AnswerAttr
	// For any but the owner, it goes on to ask for the ACL.
	if st.Uid != r.UID && dir.lacksXattrs() {
		allows |= fileshare.AnswerNoXattrs
	}
	r.forecast(dir, allows, &st)
}

// forecastRead follows a read that has reached the end of a file. The guest's kernel has dropped the
// time of access, which the next stat asks for, and cp goes on to list the extended attributes.
func (r *request) forecastRead(n *node) {
	if n.writers > 0 || n.maker != 0 || n.system || !r.mayForecast(n) {
		return
	}
	st, err := n.stat()
	// A change that the server has yet to hear of is for getattr to deal with.
	if err != nil || n.differs(&st) || !r.mayHave(&st, unix.R_OK) {
		return
	}
	allows := fileshare.AnswerAttr
	if n.lacksXattrs() {
		allows |= fileshare.AnswerNoXattrs
	}
	r.forecast(n, allows, &st)
}

// lacksXattrs is for a node that has a descriptor.
func (n *node) lacksXattrs() bool {
	size, err := unix.Listxattr(n.export.pathOf(n.file.fd), nil)
	return err == nil && size == 0
}

// forecastNew follows the making or a change of a file, by the thread that has made it and has it open still.
func (r *request) forecastNew(n *node, st *unix.Statx_t) {
	if n.maker != r.PID || n.writers == 0 {
		return
	}
	allows := fileshare.AnswerNoCapabilities
	if r.mayHave(st, unix.R_OK|unix.W_OK) {
		allows |= fileshare.AnswerAttr
	}
	// tar and cp keep a file private until they set its mode, which they do last and which confirms
	// the times. For another file the close would wait instead, and nothing would be gained.
	if st.Mode&^unix.S_IFMT&^unix.S_IRWXU == 0 {
		allows |= fileshare.AnswerTimes
	}
	r.forecast(n, allows, st)
}

// mayHave reports whether the mode is sure to give the caller that access. The kernel also asks for
// attributes before it refuses one, and must then get the host's, which may have just allowed it.
func (r *request) mayHave(st *unix.Statx_t, access uint16) bool {
	if st.Uid == r.UID {
		return st.Mode>>6&access == access
	}
	return st.Mode>>3&st.Mode&access == access
}
