package protocol

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
)

// Network is the whole state that the guest gives the sandbox's network
// namespace. The host sends it again whenever the engine changes something.
type Network struct {
	Interfaces []Interface `json:"interfaces,omitempty"`
	// Routes is the main routing table, in the kernel's order.
	Routes []Route `json:"routes,omitempty"`
	// Resolvers are the addresses at which the guest takes name queries and
	// passes them to the host, each on a [StreamDNS].
	Resolvers []netip.Addr `json:"resolvers,omitempty"`
	// Filtered says that an egress policy applies. The host then finds the
	// neighbours itself, and would not pass the guest's ARP or NDP.
	Filtered bool `json:"filtered,omitempty"`
}

// MAC is an Ethernet address.
type MAC [6]byte

// Interface is the guest's copy of an interface that the engine made.
type Interface struct {
	Name       string         `json:"name"`
	MAC        MAC            `json:"mac"`
	MTU        int            `json:"mtu"`
	Addresses  []netip.Prefix `json:"addresses,omitempty"`
	Neighbours []Neighbour    `json:"neighbours,omitempty"`
}

// Neighbour is a permanent ARP or NDP entry.
type Neighbour struct {
	Address netip.Addr `json:"address"`
	MAC     MAC        `json:"mac"`
}

// Route is an entry of the main routing table. Type, Scope and Origin hold
// the kernel's RTN_, RT_SCOPE_ and RTPROT_ numbers.
type Route struct {
	Destination netip.Prefix `json:"destination"`
	// Interface is empty for a route that leads nowhere, such as a blackhole.
	Interface string     `json:"interface,omitempty"`
	Gateway   netip.Addr `json:"gateway,omitzero"`
	Source    netip.Addr `json:"source,omitzero"`
	OnLink    bool       `json:"onLink,omitempty"`
	Metric    int        `json:"metric,omitempty"`
	MTU       int        `json:"mtu,omitempty"`
	Type      uint8      `json:"type"`
	Scope     uint8      `json:"scope,omitempty"`
	Origin    uint8      `json:"origin,omitempty"`
}

// DNSPort is the port of every resolver.
const DNSPort = 53

// MaxNameQueries is how many [StreamDNS] a guest keeps open at a time.
const MaxNameQueries = 16

// NameQuery opens a [StreamDNS], which carries one exchange:
//
//	guest: NameQuery, then the query ([WriteDNS])
//	host:  NameVerdict
//	guest: Asker, only if the name is denied
//	host:  the answer ([WriteDNS])
//
// So the guest looks for the asking process only when there is something to
// report, and while that process still waits.
type NameQuery struct {
	// Resolver is the one of [Network.Resolvers] that was asked.
	Resolver netip.Addr `json:"resolver"`
	// TCP says that the query came over TCP, so its answer may be long.
	TCP bool `json:"tcp,omitempty"`
}

// NameVerdict says whether the egress policy denies a query.
type NameVerdict struct {
	Denied bool `json:"denied,omitempty"`
}

// Asker is the process behind a query or a connection. It is zero if none
// was found.
type Asker struct {
	PID     int    `json:"pid,omitempty"`
	Command string `json:"command,omitempty"`
}

// Attempt names the first process that tried to reach a destination. It only
// adds to a report; the host's rules decide what passes.
type Attempt struct {
	Destination netip.AddrPort `json:"destination"`
	Asker
}

// StreamInquiry carries an [Inquiry] to the guest, and its answer back.
const StreamInquiry StreamKind = "inquiry"

// Inquiry asks about the TCP connections in the sandbox's namespace. No rule
// depends on the answer.
type Inquiry struct {
	// Port asks for the [Asker] that has this local port. Without it, the
	// guest sends each open [Connection], and closes the stream.
	Port uint16 `json:"port,omitempty"`
}

// Connection is a TCP connection, as the guest sees it.
type Connection struct {
	Local  netip.AddrPort `json:"local"`
	Remote netip.AddrPort `json:"remote"`
}

// WriteDNS sends a DNS message, framed as over TCP.
func WriteDNS(w io.Writer, message []byte) error {
	if len(message) > math.MaxUint16 {
		return fmt.Errorf("DNS message of %d bytes is over the limit of %d", len(message), math.MaxUint16)
	}
	_, err := w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...))
	return err
}

// ReadDNS receives a DNS message that is framed as over TCP.
func ReadDNS(r io.Reader) ([]byte, error) {
	var prefix [2]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	message := make([]byte, binary.BigEndian.Uint16(prefix[:]))
	if _, err := io.ReadFull(r, message); err != nil {
		return nil, fmt.Errorf("DNS message cut short: %w", err)
	}
	return message, nil
}

// ForwardRequest opens a [StreamForward]. The guest answers with a
// [ForwardReply], and the connection's bytes follow.
type ForwardRequest struct {
	Port uint16 `json:"port"`
	// ID lets a later request abort this one.
	ID uint64 `json:"id,omitempty"`
	// Abort, in place of the above, is the ID of a connection whose client has
	// gone. The end of a stream cannot say that, as it stands for a half-close.
	Abort uint64 `json:"abort,omitempty"`
}

// ForwardReply says whether anything in the guest took the connection.
type ForwardReply struct {
	Connected bool `json:"connected"`
}

// Aborter is a stream that can make its other end give the connection up.
type Aborter interface{ Abort() }

// Splice copies between a TCP connection and a [StreamForward] until both
// directions have ended, and closes the two. Closing a stream ends only its
// sending half, which is how a half-close crosses. If a direction fails, it
// aborts a stream that is an [Aborter].
func Splice(conn *net.TCPConn, stream net.Conn) {
	abort := func() {}
	if aborter, ok := stream.(Aborter); ok {
		abort = aborter.Abort
	}
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		if _, err := io.Copy(stream, conn); err != nil {
			abort()
		}
		_ = stream.Close()
	}()
	if _, err := io.Copy(conn, stream); err == nil {
		_ = conn.CloseWrite()
	} else {
		_ = conn.Close()
		abort()
		// Or the other end would wait for ever to write the rest.
		_, _ = io.Copy(io.Discard, stream)
	}
	<-sent
	_ = conn.Close()
}
