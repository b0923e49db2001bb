package netconf

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/csbx/csbx/pkg/protocol"
)

// socket is a line of a table such as /proc/net/tcp.
type socket struct {
	protocol.Connection
	inode string
}

// Answer answers a [protocol.StreamInquiry], and closes it.
func (s *Stack) Answer(stream net.Conn) {
	defer stream.Close()
	inquiry, err := protocol.Read[protocol.Inquiry](stream)
	if err != nil {
		return
	}
	if inquiry.Port != 0 {
		_ = protocol.Write(stream, s.findAsker(true, inquiry.Port)) // The host does without.
		return
	}
	for _, socket := range s.sockets(true) {
		// A listener has no remote port, and what no process holds has no inode.
		open := socket.Remote.Port() != 0 && socket.inode != "0"
		if open && !socket.Remote.Addr().IsLoopback() && protocol.Write(stream, socket.Connection) != nil {
			return
		}
	}
}

// sockets returns the TCP or UDP sockets of the sandbox's namespace.
func (s *Stack) sockets(tcp bool) (sockets []socket) {
	table := "/proc/thread-self/net/udp"
	if tcp {
		table = "/proc/thread-self/net/tcp"
	}
	_ = s.enter(func() error {
		for _, suffix := range []string{"", "6"} {
			content, _ := os.ReadFile(table + suffix)
			sockets = append(sockets, parseSockets(string(content))...)
		}
		return nil
	})
	return sockets
}

func parseSockets(table string) (sockets []socket) {
	const localColumn, remoteColumn, inodeColumn = 1, 2, 9
	for line := range strings.Lines(table) {
		columns := strings.Fields(line)
		if len(columns) <= inodeColumn {
			continue
		}
		ends := protocol.Connection{Local: parseEnd(columns[localColumn]), Remote: parseEnd(columns[remoteColumn])}
		if ends.Local.IsValid() {
			sockets = append(sockets, socket{ends, columns[inodeColumn]})
		}
	}
	return sockets
}

// parseEnd reads ADDRESS:PORT in hex, where the kernel has printed each four
// bytes of the address as a number of its own.
func parseEnd(text string) netip.AddrPort {
	const wordDigits = 8
	words, digits, _ := strings.Cut(text, ":")
	var octets []byte
	for ; len(words) >= wordDigits; words = words[wordDigits:] {
		word, err := strconv.ParseUint(words[:wordDigits], 16, 32)
		if err != nil {
			return netip.AddrPort{}
		}
		octets = binary.NativeEndian.AppendUint32(octets, uint32(word))
	}
	address, _ := netip.AddrFromSlice(octets)
	port, _ := strconv.ParseUint(digits, 16, 16)
	return netip.AddrPortFrom(address.Unmap(), uint16(port))
}
