package passthrough

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// lostName marks a node that the host has taken a name from.
const lostName = unix.IN_MOVE_SELF

// change is what the host has done at one place, or else to one node.
type change struct {
	place
	node   *node
	events uint32
	// former is what the guest had at the place.
	former *node
	// gone says that the last event took the name away.
	gone bool
	// seen says that the guest has been told since what the name leads to.
	seen bool
}

// changeLog holds the host's changes to a bind mount for the guest's watchers.
// The guest hears once that it has any, and fetches them at its own pace.
type changeLog struct {
	names   []*change
	byPlace map[place]*change
	nodes   map[*node]uint32
}

func (e *export) announceChange() {
	if e.changes.nodes == nil {
		e.changes = changeLog{byPlace: map[place]*change{}, nodes: map[*node]uint32{}}
		e.notices = fileshare.Frame{Kind: fileshare.KindChanged, Export: e.id}.Append(e.notices)
	}
}

func (n *node) logChange(events uint32) {
	if e := n.export; events != 0 && !e.key.root {
		e.announceChange()
		e.changes.nodes[n] |= events
	}
}

// logChange returns nil where the log is full. The folder then counts as modified.
func (p place) logChange(events uint32) *change {
	e := p.dir.export
	if e.key.root {
		return nil
	}
	if e.changes.byPlace[p] == nil && e.used.changes.get() >= maxChanges {
		p.dir.logChange(unix.IN_MODIFY)
		return nil
	}
	e.announceChange()
	return e.logAt(p, events)
}

func (e *export) logAt(p place, events uint32) *change {
	c := e.changes.byPlace[p]
	if c == nil {
		c = &change{place: p}
		e.changes.byPlace[p], e.changes.names = c, append(e.changes.names, c)
		e.used.changes.add(1)
	}
	c.events |= events
	return c
}

// logName logs a name that was made, removed or moved.
func (p place) logName(events uint32, former *node, seen bool) {
	if c := p.logChange(events); c != nil {
		c.gone, c.seen = events&(unix.IN_DELETE|unix.IN_MOVED_FROM) != 0, seen
		c.former = cmp.Or(c.former, former)
	}
}

// markSeen notes that the guest is being told what p leads to.
func (p place) markSeen() {
	e := p.dir.export
	for _, c := range [...]*change{e.changes.byPlace[p], e.act.byPlace[p]} {
		if c != nil {
			c.seen = true
		}
	}
}

// takeChanges empties the log, and returns it in the order for the actor.
func (e *export) takeChanges() ([]*change, map[place]*change) {
	var unnamed []*change
	for n, events := range e.changes.nodes {
		if events&lostName != 0 || len(n.links) == 0 {
			unnamed = append(unnamed, &change{node: n, events: events})
		}
		for _, p := range n.links {
			if events&inodeEvents != 0 {
				e.logAt(p, events&inodeEvents)
			}
		}
	}
	log := e.changes
	e.changes = changeLog{}
	// A folder that has moved takes its mounts along only if the guest meets the
	// new name before it misses the old.
	var present, gone []*change
	for _, c := range log.names {
		if c.gone {
			gone = append(gone, c)
		} else {
			present = append(present, c)
		}
	}
	return slices.Concat(present, unnamed, gone), log.byPlace
}

// describe returns a change as things stand now. One with no events is void.
func (e *export) describe(c *change) fileshare.Change {
	switch n := cmp.Or(c.node, c.dir); {
	case e.nodes[n.id] != n:
		return fileshare.Change{}
	case c.node != nil:
		return n.describeUnnamed(c.events)
	}
	path, reachable := c.guestPath()
	if !reachable {
		return fileshare.Change{}
	}
	out := fileshare.Change{Folder: c.dir.guestInode(), Path: path}
	if n := c.former; n != nil && e.nodes[n.id] == n && n.isRemoved() {
		out.Former = n.guestInode()
	}
	switch st, err := c.stat(); {
	case err == nil:
		id := numberOf(&st)
		out.Inode, out.Mode, out.Events = e.numbers.of(id.dev, id.ino), uint32(st.Mode), eventsFor(c.events, c.seen, id.kind)
	case errors.Is(err, unix.ENOENT) && c.events&nameEvents != 0:
		out.Mode, out.Events = c.kindOfGone(), unix.IN_DELETE
	}
	return out
}

// eventsFor returns what to raise for the host's events on a name that exists.
func eventsFor(host uint32, seen bool, kind uint16) uint32 {
	events := host & inodeEvents
	if host&unix.IN_MOVED_TO != 0 && kind == unix.S_IFREG {
		events |= unix.IN_MODIFY | unix.IN_CLOSE_WRITE // as an editor saves
	}
	switch {
	case host&nameEvents == 0:
	case seen || kind == unix.S_IFCHR || kind == unix.S_IFBLK:
		// To make a name anew, the guest would have to drop it, with any mount on it.
		events |= unix.IN_MODIFY
	default:
		events |= unix.IN_CREATE
	}
	return events
}

func (c *change) kindOfGone() uint32 {
	if c.events&unix.IN_ISDIR != 0 {
		return unix.S_IFDIR
	}
	return unix.S_IFREG
}

// describeUnnamed is for a watch on the top, or on a node that has lost a name.
func (n *node) describeUnnamed(events uint32) fileshare.Change {
	out := fileshare.Change{Inode: n.guestInode(), Mode: uint32(n.mode), Events: events & inodeEvents, Path: fileshare.TopName}
	if n.id == topID {
		return out
	}
	out.Path = strconv.FormatUint(n.id, 10)
	if n.kind == unix.S_IFDIR {
		out.Events = 0 // a second name would move it
	} else if events&lostName != 0 {
		out.Events |= unix.IN_MODIFY
	}
	if n.isRemoved() {
		out.Events |= unix.IN_DELETE
	}
	return out
}

func (n *node) isRemoved() bool {
	if n.id == topID || len(n.links) > 0 {
		return false
	}
	st, err := n.stat()
	return err == nil && st.Nlink == 0 || err != nil && n.kind != unix.S_IFDIR
}

func (n *node) guestInode() uint64 { return n.export.numbers.of(n.dev, n.ino) }

func (p place) stat() (unix.Statx_t, error) {
	dir, err := p.dir.descriptor(pathOnly)
	if err != nil {
		return unix.Statx_t{}, err
	}
	return statAt(dir, p.name)
}

// guestPath leads from the root of the guest's mount to p.
func (p place) guestPath() (path string, reachable bool) {
	names, length := []string{p.name}, len(p.name)
	for p.dir.id != topID {
		// Renames on the host can leave the recorded places in a circle.
		if len(p.dir.links) == 0 || length > maxChangePath {
			return "", false
		}
		p = p.dir.links[len(p.dir.links)-1]
		names, length = append(names, p.name), length+1+len(p.name)
	}
	names = append(names, fileshare.TopName)
	slices.Reverse(names)
	return strings.Join(names, "/"), true
}

// leadsToANode reports whether a folder holds something that the guest remembers.
// A watch pins an inode in the guest, but not the folders above it.
func (n *node) leadsToANode() bool {
	if n.export.key.root {
		return false
	}
	for _, child := range n.entries {
		if child != nil {
			return true
		}
	}
	return false
}
