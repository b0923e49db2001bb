package passthrough

import (
	"path"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// lostName marks a node that the host has taken a name from.
const lostName = unix.IN_DELETE_SELF

// change is one of the host's events: at a place, or else on a node.
type change struct {
	events uint32
	// A move has IN_MOVE for its events, and lacks the place that is out of sight.
	place, to place
	// node is what the guest had at the place, and former what it had at to.
	node, former *node
}

// changeLog holds the host's changes for the guest's watchers, in order. The guest
// hears once that it has any, and fetches them at its own pace.
type changeLog struct {
	list []*change
	// last has the latest change at each place, and lastOn that on each node.
	last   map[place]*change
	lastOn map[*node]*change
	// seen has the places of which the guest has been told since their last change.
	seen map[place]bool
	// move waits for the second half that has its cookie.
	move   *change
	cookie uint32
}

// log returns nil where nobody could be woken.
func (e *export) log() *changeLog {
	if !e.seesOpens() {
		return nil
	}
	if e.changes.last == nil {
		e.changes = changeLog{last: map[place]*change{}, lastOn: map[*node]*change{}, seen: map[place]bool{}}
		e.notices = fileshare.Frame{Kind: fileshare.KindChanged, Export: e.id}.Append(e.notices)
	}
	return &e.changes
}

func (e *export) logIsFull() bool { return e.used.changes.get() >= maxChanges }

func (e *export) appendChange(c *change) {
	log := &e.changes
	log.list = append(log.list, c)
	e.used.changes.add(1)
	if c.place.dir != nil {
		log.last[c.place] = c
	}
	if c.node != nil {
		log.lastOn[c.node] = c
	}
}

// logChange logs what the node's own watch has reported. Past the limit, each node
// still gets one change.
func (n *node) logChange(events uint32) {
	e := n.export
	if events == 0 || e.log() == nil {
		return
	}
	switch last := e.changes.lastOn[n]; {
	case last != nil && last.events&^unix.IN_ISDIR == events: // as a rule by the directory's watch
	case last != nil && last.place.dir == nil && last.events&nameEvents == 0 && e.logIsFull():
		last.events |= events
	default:
		e.appendChange(&change{node: n, events: events})
	}
}

// logChange logs an event of a directory's watch, which the guest had node for. It
// returns nil where the log is full, and the directory then counts as modified.
func (p place) logChange(events uint32, node *node) *change {
	e := p.dir.export
	if events&^unix.IN_ISDIR == 0 || e.log() == nil {
		return nil
	}
	last := e.changes.last[p]
	if last != nil && (last.events|events)&nameEvents == 0 && (last.events == events || e.logIsFull()) {
		last.events |= events
		return last
	}
	if e.logIsFull() {
		p.dir.logChange(unix.IN_MODIFY)
		if node != nil {
			node.logChange(events & inodeEvents)
		}
		return nil
	}
	c := &change{place: p, node: node, events: events}
	e.appendChange(c)
	return c
}

// logName logs a name that was made, removed or moved. former is what the guest had
// there, and seen says that it knows already what is there now.
func (p place) logName(event unix.InotifyEvent, former *node, seen bool) {
	e, isDir := p.dir.export, event.Mask&unix.IN_ISDIR
	log := e.log()
	if log == nil {
		return
	}
	if log.last[p] != nil || !e.logIsFull() {
		log.seen[p] = seen
	}
	switch kind := event.Mask & nameEvents; {
	case kind&unix.IN_MOVE == 0:
		if c := p.logChange(kind|isDir, nil); c != nil {
			c.former = former
		}
	case e.revision == firstRevision && kind == unix.IN_MOVED_FROM:
		p.logChange(unix.IN_DELETE|isDir, nil)
	case e.revision == firstRevision:
		p.logChange(unix.IN_CREATE|unix.IN_MODIFY|unix.IN_CLOSE_WRITE|isDir, nil)
	case kind == unix.IN_MOVED_FROM:
		log.move, log.cookie = p.logChange(unix.IN_MOVE|isDir, former), event.Cookie
	case log.move != nil && log.cookie == event.Cookie:
		log.move.to, log.move.former, log.last[p], log.move = p, former, log.move, nil
	default:
		if c := p.logChange(unix.IN_MOVE|isDir, nil); c != nil {
			c.place, c.to, c.former = place{}, p, former
		}
	}
}

// markSeen notes that the guest is being told what p leads to.
func (p place) markSeen() {
	e := p.dir.export
	for _, log := range [...]*changeLog{&e.changes, &e.act.changeLog} {
		if log.last[p] != nil {
			log.seen[p] = true
		}
	}
}

// knows reports whether the guest still has a node, which may be nil.
func (e *export) knows(n *node) bool { return n != nil && e.nodes[n.id] == n }

func (c *change) isMove() bool { return c.events&unix.IN_MOVE != 0 }

// kind is the type for a file that is no longer there to tell.
func (c *change) kind() uint16 {
	if c.events&unix.IN_ISDIR != 0 {
		return unix.S_IFDIR
	}
	return unix.S_IFREG
}

// current returns what is at the change's place now, if the actor can take that
// for the file that the change was made to.
func (c *change) current() (st unix.Statx_t, ok bool) {
	st, err := c.place.stat()
	kind := st.Mode & unix.S_IFMT
	return st, err == nil && (kind == unix.S_IFDIR) == (c.kind() == unix.S_IFDIR) && kind != unix.S_IFCHR && kind != unix.S_IFBLK
}

// describe returns what the actor is to do for a change, as things stand now. That
// is two steps for a move, and at least one, which may be void.
func (e *export) describe(c *change) []fileshare.Change {
	switch {
	case c.isMove():
		from, to := e.describePlace(c, c.place, unix.IN_MOVED_FROM), e.describePlace(c, c.to, unix.IN_MOVED_TO)
		if e.knows(c.node) {
			from.Inode = c.node.guestInode()
		}
		return []fileshare.Change{from, to}
	case c.place.dir == nil:
		return []fileshare.Change{e.describeNode(c.node, c.events)}
	}
	out := e.describePlace(c, c.place, c.events&^unix.IN_ISDIR)
	if out.Path == "" {
		return []fileshare.Change{e.describeNode(c.node, c.events)}
	}
	if st, ok := c.current(); ok && c.events&unix.IN_DELETE == 0 {
		id := numberOf(&st)
		out.Inode, out.Mode = e.numbers.of(id.dev, id.ino), uint32(st.Mode)
	}
	if e.revision == firstRevision && out.Mode&0o111 != 0 {
		out.Events &^= unix.IN_CLOSE_WRITE // That actor would keep the program from being run.
	}
	if e.knows(c.node) && c.node.guestInode() != out.Inode {
		return []fileshare.Change{out, e.describeNode(c.node, c.events)}
	}
	return []fileshare.Change{out}
}

// describePlace gives no path for a place that is out of sight.
func (e *export) describePlace(c *change, p place, events uint32) fileshare.Change {
	out := fileshare.Change{Events: events, Mode: uint32(c.kind())}
	if !e.knows(p.dir) {
		return out
	}
	if dir, ok := p.dir.actorsPath(); ok {
		out.Folder, out.Path = p.dir.guestInode(), path.Join(dir, p.name)
	}
	if events != unix.IN_MOVED_FROM && e.knows(c.former) && c.former.isRemoved() {
		out.Former = c.former.guestInode()
	}
	return out
}

// describeNode is for the watches on the node itself.
func (e *export) describeNode(n *node, events uint32) fileshare.Change {
	if !e.knows(n) {
		return fileshare.Change{}
	}
	out := fileshare.Change{Inode: n.guestInode(), Mode: uint32(n.mode), Events: events & inodeEvents, Path: n.alias()}
	if n.kind == unix.S_IFDIR {
		var ok bool
		if out.Path, ok = n.actorsPath(); !ok {
			return fileshare.Change{}
		}
	}
	if events&lostName != 0 && n.isRemoved() {
		out.Events |= unix.IN_DELETE
	}
	return out
}

// alias is a name in the lobby that only the actor finds.
func (n *node) alias() string { return strconv.FormatUint(n.id, 10) }

// actorsPath leads from the root of the guest's mount to a directory.
func (n *node) actorsPath() (string, bool) {
	way, from := n.pathFromTop()
	switch {
	case from == nil:
		return "", false
	case from.tops > 0:
		return from.topOf().inLobby(way), true
	}
	return path.Join(from.alias(), way), true
}

func (n *node) isRemoved() bool {
	if n.tops > 0 || len(n.links) > 0 {
		return false
	}
	st, err := n.stat()
	return err == nil && st.Nlink == 0 || err != nil && n.kind != unix.S_IFDIR && !n.movedAway
}

func (n *node) guestInode() uint64 { return n.export.numbers.of(n.dev, n.ino) }

func (p place) stat() (unix.Statx_t, error) {
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return unix.Statx_t{}, err
	}
	return statAt(dir, p.name)
}

// leadsToANode reports whether a folder holds something that the guest remembers.
// A watch pins an inode in the guest, but not the folders above it.
func (n *node) leadsToANode() bool {
	if !n.export.seesOpens() {
		return false
	}
	for _, child := range n.entries {
		if child != nil {
			return true
		}
	}
	return false
}
