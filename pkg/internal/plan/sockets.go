package plan

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/protocol"
)

// maxSockets bounds a container's forwarded sockets, each of which has a helper.
const maxSockets = 8

// Socket is a socket of the host that the guest may connect to.
type Socket struct {
	// Path had no link in it when it was checked against the operator's list.
	Path string
	protocol.Socket
}

// socketList holds the patterns of forward_sockets. They are matched against real
// paths, and no link in them is followed: whoever can write to a folder on the way,
// a container included, could otherwise make an entry mean any socket.
type socketList []string

func newSocketList(patterns []string) (list socketList) {
	for _, pattern := range patterns {
		// The one link that every host has, and that Docker's socket is known by.
		if rest, ok := strings.CutPrefix(pattern, "/var/run/"); ok {
			list = append(list, "/run/"+rest)
		}
	}
	return append(list, patterns...)
}

func (l socketList) has(realPath string) bool {
	return slices.ContainsFunc(l, func(pattern string) bool {
		matches, _ := filepath.Match(pattern, realPath) // The settings have checked it.
		return matches
	})
}

// planSockets forwards the listed sockets that the binds show, in their order.
func (p *Plan) planSockets(in Input, confined bool) error {
	list, why := newSocketList(in.Settings.ForwardSockets), "it is not in forward_sockets, in csbx's config.toml"
	if confined {
		list, why = nil, "forward_sockets does not hold under a profile"
	}
	for _, index := range slices.Sorted(maps.Keys(p.Shares)) {
		share := p.Shares[index]
		source, err := in.Host.Inspect(share.Source)
		if err != nil || source.Type != unix.S_IFSOCK && (source.Type != unix.S_IFDIR || len(list) == 0) {
			continue // Sharing it meets the same failure.
		}
		path, err := in.Host.RealPath(share.Source)
		switch {
		case err != nil:
			return fmt.Errorf("the mount source %s: %w", share.Source, err)
		case source.Type == unix.S_IFDIR:
			p.forwardBelow(in.Host, list, index, path, source)
		case list.has(path):
			p.forward(path, source, index, "")
			delete(p.Shares, index)
		default:
			p.Notes = append(p.Notes, fmt.Sprintf("the host socket %s is mounted on %s but refuses connections: %s", path, p.Guest.Mounts[index].Destination, why))
		}
	}
	if len(p.Sockets) > maxSockets {
		return fmt.Errorf("%d mounted sockets are in forward_sockets, and the limit is %d; mount fewer, or narrow the list", len(p.Sockets), maxSockets)
	}
	return nil
}

// forwardBelow is for the sockets that a mounted folder holds by now.
func (p *Plan) forwardBelow(host Host, list socketList, index int, dir string, folder bundle.Source) {
	var paths []string
	for _, pattern := range list {
		matches, _ := host.Glob(pattern) // It fails only for a bad pattern.
		paths = append(paths, matches...)
	}
	slices.Sort(paths)
	for _, path := range slices.Compact(paths) {
		below, inside := strings.CutPrefix(path, strings.TrimSuffix(dir, "/")+"/")
		if !inside {
			continue
		}
		if resolved, err := host.RealPath(path); err != nil || resolved != path {
			continue
		}
		socket, err := host.Inspect(path)
		if err == nil && socket.Type == unix.S_IFSOCK && (p.Shares[index].Recursive || socket.Device == folder.Device) {
			p.forward(path, socket, index, below)
		}
	}
}

func (p *Plan) forward(path string, source bundle.Source, mount int, below string) {
	p.Sockets = append(p.Sockets, Socket{path, protocol.Socket{Mount: mount, Below: below, UID: source.UID, GID: source.GID, Mode: source.Permissions}})
}
