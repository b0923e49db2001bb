package passthrough

import (
	"path"
	"strconv"
	"sync"
)

// MaxNotes bounds the lines that a server logs, since a workload can set them off.
const MaxNotes = 32

type notes struct {
	log  func(line string)
	mu   sync.Mutex
	said map[string]bool
}

// note logs a line, unless it has been logged before.
func (s *Server) note(line string) {
	n := &s.notes
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.said[line] && len(n.said) < MaxNotes {
		n.said[line] = true
		n.log(line)
	}
}

// containerPath returns where a container has the node, as far as that is known.
func (n *node) containerPath() string {
	way, from := n.pathFromTop()
	if from == nil || from.tops == 0 {
		return way
	}
	return path.Join(from.topOf().path, way)
}

// describe takes a place with no directory for a whole path.
func (p place) describe() string {
	if p.dir == nil {
		return quote(p.name)
	}
	return quote(path.Join(p.dir.containerPath(), p.name))
}

// quote keeps a name that a workload chose short, and text.
func quote(path string) string {
	const most = 512
	return strconv.Quote(path[:min(len(path), most)])
}
