package network

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestANameWithNoPortOpensOnlyTheCheckedPorts(t *testing.T) {
	bothWays(t, func(t *testing.T, uplink bool) {
		s := newSites(t, must(egress.Parse([]string{"one.test"})), uplink)
		s.world.echo(":8443")
		s.world.echo(":443")
		for _, address := range sharedAddresses {
			s.gets(s.connect(address+":80"), "one.test", true)
			s.isRefused("tcp", address+":8443")
			s.isRefused("udp", address+":8443")
			s.reports(protocol.Event{Kind: protocol.EventName, Detail: "one.test:8443"})
			s.reports(protocol.Event{Kind: protocol.EventAddress, Detail: address + ":8443"})
			s.isRefused("udp", address+":443")
			s.reports(protocol.Event{Kind: protocol.EventAddress, Detail: address + ":443"})
		}
		ping := must(s.guest.dial("ip4:icmp", "203.0.113.1"))
		must(ping.Write([]byte{8, 0, 0xf7, 0xff, 0, 0, 0, 0}))
		if _, err := ping.Read(make([]byte, 100)); !errors.Is(err, unix.EHOSTUNREACH) {
			t.Errorf("a ping gave %v, want a refusal", err)
		}
	})
}
