package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// streamTimeout bounds a whole exchange with the guest.
	streamTimeout = time.Minute
	// maxResolvers is above the three that C libraries use.
	maxResolvers = 8
)

var dockerResolver = netip.AddrFrom4([4]byte{127, 0, 0, 11})

// relayed returns the resolvers whose queries the guest must pass to the host.
//
// Without a policy those are the ones that only this namespace can reach.
// Localhost itself is not among them: it means a server in the container.
func relayed(listed []netip.Addr, filtered bool) []netip.Addr {
	if filtered && len(listed) == 0 {
		// This is where a C library then asks, and the name is worth reporting.
		return []netip.Addr{ipv4.loopback}
	}
	var resolvers []netip.Addr
	for _, address := range listed {
		address = address.Unmap()
		if address.IsUnspecified() {
			address = familyOf(address).loopback
		}
		wanted := filtered || address.IsLoopback() && address != familyOf(address).loopback
		if wanted && !slices.Contains(resolvers, address) && len(resolvers) < maxResolvers {
			resolvers = append(resolvers, address)
		}
	}
	return resolvers
}

// ServeDNS answers the query on a [protocol.StreamDNS], and closes it.
func (n *Network) ServeDNS(stream net.Conn) {
	defer stream.Close()
	if err := n.serveDNS(stream); err != nil {
		logrus.WithError(err).Debug("cannot answer a name query")
	}
}

func (n *Network) serveDNS(stream net.Conn) error {
	if err := stream.SetDeadline(time.Now().Add(streamTimeout)); err != nil {
		return err
	}
	request, err := protocol.Read[protocol.NameQuery](stream)
	if err != nil {
		return err
	}
	if !slices.Contains(*n.resolvers.Load(), request.Resolver) {
		return errors.New("the guest asked for a resolver that is not the container's")
	}
	query, err := protocol.ReadDNS(stream)
	if err != nil {
		return err
	}
	server := netip.AddrPortFrom(request.Resolver, protocol.DNSPort)
	var result outcome
	if policy := n.rules.policy(); policy == nil {
		result.answer, err = n.relay(server, query, request.TCP)
	} else {
		names := nameFilter{policy, func(q *dns.Msg) (*dns.Msg, error) { return n.ask(server, q) }, n.rules.open}
		result, err = names.answer(query, request.TCP)
	}
	if err != nil {
		return err
	}

	report := result.denied != "" && n.denials.isNew(protocol.EventName, result.denied)
	err = protocol.Write(stream, protocol.NameVerdict{Denied: report})
	if report {
		// A guest that does not say who asked is reported all the same.
		asker, _ := protocol.Read[protocol.Asker](stream)
		n.denials.report(newEvent(protocol.EventName, result.denied, asker))
	}
	if err != nil {
		return err
	}
	return protocol.WriteDNS(stream, result.answer)
}

// relay passes a query on as it is, and answers for a resolver that does not.
func (n *Network) relay(server netip.AddrPort, query []byte, tcp bool) ([]byte, error) {
	answer, err := n.exchange(server, query, tcp)
	if err == nil {
		return answer, nil
	}
	var parsed dns.Msg
	if parsed.Unpack(query) != nil {
		return nil, err
	}
	return replyTo(&parsed, dns.RcodeServerFailure).Pack()
}

// ask puts a query to a resolver, over TCP if the answer is too long for UDP.
func (n *Network) ask(server netip.AddrPort, query *dns.Msg) (*dns.Msg, error) {
	packed, err := query.Pack()
	if err != nil {
		return nil, err
	}
	var reply dns.Msg
	for _, tcp := range []bool{false, true} {
		answer, err := n.exchange(server, packed, tcp)
		if err != nil {
			return nil, err
		}
		if err := reply.Unpack(answer); !reply.Truncated {
			return &reply, err
		}
	}
	return nil, fmt.Errorf("resolver %s cut its answer short", server)
}
