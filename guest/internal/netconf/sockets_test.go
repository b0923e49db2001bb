package netconf

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
)

func (g *guest) inquire(t *testing.T, inquiry protocol.Inquiry) net.Conn {
	host, stream := net.Pipe()
	go g.Answer(stream)
	check(t, protocol.Write(host, inquiry))
	return host
}

func TestInquiries(t *testing.T) {
	g := newGuest(t)
	g.apply(t, oneNetwork())
	g.container.listen(t, "127.0.0.1:81")
	g.container.dial(t, "tcp", "127.0.0.1:81")
	var want, got []protocol.Connection
	for _, address := range []string{"10.0.0.1:80", "[fd00::1]:80"} {
		g.world.listen(t, address)
		local := g.container.dial(t, "tcp", address).LocalAddr().(*net.TCPAddr).AddrPort()
		want = append(want, protocol.Connection{Local: local, Remote: netip.MustParseAddrPort(address)})
		if asker := must(protocol.Read[protocol.Asker](g.inquire(t, protocol.Inquiry{Port: local.Port()}))); asker.PID != os.Getpid() {
			t.Errorf("%s is said to be held by %+v", local, asker)
		}
	}
	for stream := g.inquire(t, protocol.Inquiry{}); ; {
		connection, err := protocol.Read[protocol.Connection](stream)
		if err != nil {
			break
		}
		got = append(got, connection)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the connections are %v, want %v", got, want)
	}
}
