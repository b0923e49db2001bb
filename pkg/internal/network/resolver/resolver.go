// Package resolver puts a DNS message to a name server, and reads neither it
// nor the answer beyond their IDs.
package resolver

import (
	"encoding/binary"
	"errors"
	"math"
	"net"
	"net/netip"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

// timeout is below the C library's five seconds, so that a client hears of a
// failure and moves on to its next resolver.
const timeout = 4 * time.Second

// Exchange returns the server's answer to a query.
func Exchange(server netip.AddrPort, query []byte, tcp bool) ([]byte, error) {
	const idSize = 2
	if len(query) < idSize {
		return nil, errors.New("the query is cut short")
	}
	transport := "udp"
	if tcp {
		transport = "tcp"
	}
	dialer := net.Dialer{Deadline: time.Now().Add(timeout)}
	conn, err := dialer.Dial(transport, server.String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(dialer.Deadline); err != nil {
		return nil, err
	}
	if tcp {
		if err := protocol.WriteDNS(conn, query); err != nil {
			return nil, err
		}
		return protocol.ReadDNS(conn)
	}
	if _, err := conn.Write(query); err != nil {
		return nil, err
	}
	for answer := make([]byte, math.MaxUint16); ; {
		size, err := conn.Read(answer)
		if err != nil || size >= idSize && binary.BigEndian.Uint16(answer) == binary.BigEndian.Uint16(query) {
			return answer[:size], err
		}
	}
}
