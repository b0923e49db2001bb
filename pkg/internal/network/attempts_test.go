package network

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestDeniedAddressesNameTheirProcess(t *testing.T) {
	var events []protocol.Event
	n := &Network{
		rules:   &ruleset{grants: egress.NewGrants(must(egress.Parse([]string{"192.0.2.9:80"})))},
		denials: &denials{report: func(event protocol.Event) { events = append(events, event) }},
	}
	n.resolvers.Store(&[]netip.Addr{netip.MustParseAddr("192.0.2.53")})
	n.links.Store(new([]link))
	tell := func(addresses ...string) {
		guest, host := net.Pipe()
		go func() {
			for _, address := range addresses {
				must(0, protocol.Write(guest, protocol.Attempt{Destination: netip.MustParseAddrPort(address), Asker: testAsker}))
			}
			_ = guest.Close()
		}()
		n.ServeAttempts(host)
	}
	deny := func(address string) { n.denials.deny(destination(netip.MustParseAddrPort(address))) }

	// With no interface, the guest's word is all that there is.
	tell("192.0.2.9:80", "192.0.2.53:53", "192.0.2.1:1")
	// With one, a packet must be denied, before or after.
	n.links.Store(&[]link{{}})
	deny("192.0.2.1:2")
	tell("192.0.2.1:2", "192.0.2.1:3", "192.0.2.1:80")
	deny("192.0.2.1:3")
	deny("192.0.2.1:4")
	deny("192.0.2.1:4")
	n.Flush()

	want := []protocol.Event{
		newEvent(protocol.EventAddress, "192.0.2.1:1", testAsker),
		newEvent(protocol.EventAddress, "192.0.2.1:2", testAsker),
		newEvent(protocol.EventAddress, "192.0.2.1:3", testAsker),
		{Kind: protocol.EventAddress, Detail: "192.0.2.1:4"},
	}
	if !slices.Equal(events, want) {
		t.Errorf("reported %+v, want %+v", events, want)
	}
}
