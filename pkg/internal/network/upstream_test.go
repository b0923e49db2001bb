package network

import (
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestAnUnreliableResolver(t *testing.T) {
	answer := zone("lossy.test. A 192.0.2.1", "formerr.test. A 192.0.2.1", "notimp.test. A 192.0.2.1", "servfail.test. A 192.0.2.1", "bare.test. A 192.0.2.1")
	codes := map[string]int{"formerr.test.": dns.RcodeFormatError, "notimp.test.": dns.RcodeNotImplemented, "servfail.test.": dns.RcodeServerFailure}
	var lossy atomic.Int32
	handler := func(w dns.ResponseWriter, query *dns.Msg) {
		switch name := query.Question[0].Name; {
		case name == "lossy.test." && lossy.Add(1) <= 2:
		case name == "bare.test." && query.IsEdns0() != nil:
			// Its counts are the query's, and nothing follows them.
			header := must(query.Pack())[:12]
			header[2], header[3] = 0x80, dns.RcodeFormatError
			must(w.Write(header))
		case codes[name] != 0 && query.IsEdns0() != nil:
			must(0, w.WriteMsg(new(dns.Msg).SetRcode(query, codes[name])))
		default:
			answer(w, query)
		}
	}
	bothWays(t, func(t *testing.T, uplink bool) {
		s := newSites(t, must(egress.Parse([]string{"*.test"})), uplink)
		s.world.serveDNS("203.0.113.2:53", handler)
		resolver := protocol.NameQuery{Resolver: netip.MustParseAddr("203.0.113.2")}
		s.useResolvers(resolver.Resolver)
		for _, name := range []string{"lossy", "formerr", "notimp", "servfail", "bare"} {
			t.Run(name, func(t *testing.T) {
				if reply, err := s.query(resolver, name+".test.", dns.TypeA); err != nil || len(reply.Answer) != 1 {
					t.Errorf("got %v, %v", reply, err)
				}
			})
		}
	})
}
