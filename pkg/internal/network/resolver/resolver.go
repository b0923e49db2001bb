// Package resolver puts a DNS message to a name server, and reads neither it
// nor the answer beyond their IDs.
package resolver

import (
	"encoding/binary"
	"errors"
	"math"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// timeout is below the C library's five seconds, so that a client hears of a
	// failure and moves on to its next resolver.
	timeout = 4 * time.Second
	// firstResend is the wait before a datagram is sent again. Each later one is double.
	firstResend = 400 * time.Millisecond
	idSize      = 2
)

// Exchange returns the server's answer to a query.
func Exchange(server netip.AddrPort, query []byte, tcp bool) ([]byte, error) {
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
	// All copies have one port and ID, so a slow answer to the first still counts.
	for wait := firstResend; ; wait *= 2 {
		left := time.Until(dialer.Deadline)
		answer, err := exchangeDatagram(conn, query, min(wait, left))
		if !errors.Is(err, os.ErrDeadlineExceeded) || wait >= left {
			return answer, err
		}
	}
}

func exchangeDatagram(conn net.Conn, query []byte, wait time.Duration) ([]byte, error) {
	if err := conn.SetDeadline(time.Now().Add(wait)); err != nil {
		return nil, err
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
