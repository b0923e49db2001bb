package network

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

var sharedAddresses = []string{"203.0.113.1", "[2001:db8::1]"}

// sites is a sandbox whose world has one.test, two.test and other.test on
// sharedAddresses, and far.test elsewhere. Port 22 echoes.
type sites struct {
	*sandbox
	resolver protocol.NameQuery
	// open are the guest's connections, of which it tells the host.
	mu   sync.Mutex
	open []protocol.Connection
}

// newSites resolves the sites that policy allows. With uplink there is no engine.
func newSites(t *testing.T, policy *egress.Policy, uplink bool) *sites {
	s := &sites{resolver: protocol.NameQuery{Resolver: netip.MustParseAddr("203.0.113.3")}}
	s.sandbox = newSandbox(t, policy, func(s *sandbox, config *Config) {
		if uplink {
			config.Uplink = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), s.world.Fd())
		}
	})
	if uplink {
		for _, address := range []string{"203.0.113.1", "203.0.113.2", "203.0.113.3", "10.0.0.1", "2001:db8::1"} {
			s.world.IP(t, "address add "+address+" dev lo")
		}
	} else {
		s.plugInternet()
	}
	records := []string{"far.test. A 203.0.113.2", "near.test. A 10.0.0.1", "near.test. A 127.0.0.1"}
	for _, name := range []string{"one", "two", "other"} {
		records = append(records, name+".test. A 203.0.113.1", name+".test. AAAA 2001:db8::1")
	}
	s.world.serveDNS("203.0.113.3:53", zone(records...))
	s.world.echo(":22")
	s.world.Do(func() {
		listener := must(net.Listen("tcp", ":80"))
		go func() {
			_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Host) }))
		}()
	})
	go s.answerInquiries()
	s.join(JoinOptions{Resolvers: []netip.Addr{s.resolver.Resolver}})
	for _, name := range []egress.Name{"one.test", "two.test", "far.test"} {
		if policy != nil && len(policy.Ports(name)) > 0 {
			must(s.query(s.resolver, string(name)+".", dns.TypeA))
			must(s.query(s.resolver, string(name)+".", dns.TypeAAAA))
		}
	}
	return s
}

func (s *sites) answerInquiries() {
	for {
		stream := must(s.guestEnd.Accept())
		if must(protocol.Read[protocol.Inquiry](stream)).Port != 0 {
			must(0, protocol.Write(stream, testAsker))
		} else {
			s.mu.Lock()
			for _, connection := range s.open {
				must(0, protocol.Write(stream, connection))
			}
			s.mu.Unlock()
		}
		stream.Close()
	}
}

func (s *sites) connect(address string) net.Conn {
	s.t.Helper()
	conn, err := s.guest.dial("tcp", address)
	check(s.t, err)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open = append(s.open, protocol.Connection{Local: conn.LocalAddr().(*net.TCPAddr).AddrPort(), Remote: netip.MustParseAddrPort(address)})
	return conn
}

// gets checks whether a site answers a request on conn.
func (s *sites) gets(conn net.Conn, host string, want bool) {
	s.t.Helper()
	fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\n\r\n", host)
	var page []byte
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err == nil {
		page, err = io.ReadAll(response.Body)
	}
	if got := string(page) == host; got != want || errors.Is(err, os.ErrDeadlineExceeded) {
		s.t.Fatalf("%s at %s gave %q, %v", host, conn.RemoteAddr(), page, err)
	}
}

// isCut checks that a process that only waits on conn is woken.
func (s *sites) isCut(conn net.Conn) {
	s.t.Helper()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
		s.t.Fatalf("the connection to %s gave %v, want a reset", conn.RemoteAddr(), err)
	}
}

func (s *sites) narrow(entries ...string) error {
	return s.Narrow(s.t.Context(), entries, must(RefusalSocket()))
}

func byAsker(kind protocol.EventKind, detail string) protocol.Event {
	return newEvent(kind, detail, testAsker)
}

// bothWays runs a test with an engine's network, or with the uplink, as its name says.
func bothWays(t *testing.T, test func(t *testing.T, uplink bool)) {
	for name, uplink := range map[string]bool{"engine": false, "uplink": true} {
		t.Run(name, func(t *testing.T) {
			if isolated(t) {
				test(t, uplink)
			}
		})
	}
}

func TestANameOpensOnlyItsOwnSite(t *testing.T) {
	bothWays(t, func(t *testing.T, uplink bool) {
		s := newSites(t, must(egress.Parse([]string{"one.test", "one.test:22", "far.test:80"})), uplink)
		s.world.echo(":443")
		for i, address := range sharedAddresses {
			conn := s.connect(address + ":80")
			s.gets(conn, "one.test", true)
			s.gets(conn, "ONE.test:80", true)
			s.gets(conn, "other.test", false)
			if i == 0 {
				s.reports(byAsker(protocol.EventName, "other.test"))
			}
			s.gets(s.connect(address+":80"), "other.test", false)
			s.gets(s.connect(address+":80"), "far.test", false)
			s.reports(byAsker(protocol.EventName, "far.test (at "+address+":80, which is not allowed by that name)"))
			s.gets(s.connect(address+":80"), address, false)
			s.reports(byAsker(protocol.EventAddress, address+":80"))

			conn = s.connect(address + ":443")
			must(io.WriteString(conn, "SSH-2.0-x\r\n"))
			s.isCut(conn)
			s.reports(byAsker(protocol.EventAddress, address+":443"))
			s.isRefused("udp", address+":443")
			s.guest.reaches(t, "tcp", address+":22", 4<<20)
		}
		s.gets(s.connect("203.0.113.2:80"), "far.test", true)
		s.isDenied("203.0.113.2:22")
	})
}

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

func TestAnAddressIsNotChecked(t *testing.T) {
	bothWays(t, func(t *testing.T, uplink bool) {
		s := newSites(t, must(egress.Parse([]string{"one.test", "203.0.113.1:80"})), uplink)
		s.gets(s.connect("203.0.113.1:80"), "other.test", true)
		s.gets(s.connect("[2001:db8::1]:80"), "other.test", false)
	})
}

func TestOnlyANameAtACheckedPortCostsAProxy(t *testing.T) {
	if !isolated(t) {
		return
	}
	for list, want := range map[string]bool{"": false, "192.0.2.1 one.test:22": false, "one.test:443": true, "*.test": true} {
		n := must(Open(Config{Policy: must(egress.Parse(strings.Fields(list))), ProxyUser: 65534, OnLost: func(error) {}}))
		if got := n.proxy != nil; got != want {
			t.Errorf("the list %q has a proxy: %v", list, got)
		}
		check(t, n.Close())
		if links := must(net.Interfaces()); len(links) != 1 {
			t.Errorf("the list %q has left %v", list, links)
		}
	}
}

func TestTheUplinksOwnAddressesStayClosed(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSites(t, must(egress.Parse([]string{"near.test", "203.0.113.2"})), true)
	if reply := must(s.query(s.resolver, "near.test.", dns.TypeA)); len(reply.Answer) != 0 {
		t.Errorf("got %v", reply)
	}
	<-s.denied
	s.isDenied("10.0.0.1:22")
	s.isDenied("10.0.0.1:80")
	s.guest.reaches(t, "tcp", "203.0.113.2:22", 100)
	s.isRefused("udp", "203.0.113.2:22")
}

func TestNarrowing(t *testing.T) {
	bothWays(t, func(t *testing.T, uplink bool) {
		s := newSites(t, must(egress.Parse([]string{"one.test", "one.test:22", "two.test", "far.test", "far.test:22", "203.0.113.3"})), uplink)
		var kept, cut []net.Conn
		for _, address := range sharedAddresses {
			kept, cut = append(kept, s.connect(address+":80")), append(cut, s.connect(address+":80"))
			s.gets(kept[len(kept)-1], "one.test", true)
			s.gets(cut[len(cut)-1], "two.test", true)
		}
		for _, address := range append(sharedAddresses, "203.0.113.2", "203.0.113.3") {
			cut = append(cut, s.connect(address+":22"))
			echoes(t, cut[len(cut)-1], 10)
		}
		if err := s.narrow("one.test", "other.test"); err == nil || !strings.Contains(err.Error(), `"other.test" would widen`) {
			t.Fatalf("a wider list gave %v", err)
		}
		echoes(t, cut[len(cut)-1], 10)

		check(t, s.narrow("one.test:80"))
		for _, conn := range cut {
			s.isCut(conn)
		}
		for i, conn := range kept {
			s.gets(conn, "one.test", true)
			s.gets(s.connect(sharedAddresses[i]+":80"), "one.test", true)
			s.gets(s.connect(sharedAddresses[i]+":80"), "two.test", false)
		}
		s.isRefused("tcp", "203.0.113.2:80")
		if reply := must(s.query(s.resolver, "two.test.", dns.TypeA)); reply.Rcode != dns.RcodeNameError {
			t.Errorf("a name that is no longer allowed gave %v", reply)
		}
		if s.narrow("one.test") == nil {
			t.Error("the list went back to an earlier one")
		}

		check(t, s.narrow())
		for i, conn := range kept {
			s.isCut(conn)
			s.isRefused("tcp", sharedAddresses[i]+":80")
		}
	})
}

func TestNarrowingASandboxWithNoList(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSites(t, nil, false)
	kept, cut := s.connect("203.0.113.2:22"), []net.Conn{s.connect("203.0.113.1:22"), s.connect("[2001:db8::1]:22")}
	if err := s.narrow("one.test:443"); err == nil || !strings.Contains(err.Error(), "cannot filter by SNI and Host") {
		t.Fatalf("a name gave %v", err)
	}
	echoes(t, cut[0], 10)
	check(t, s.narrow("203.0.113.2"))
	for _, conn := range cut {
		s.isCut(conn)
		s.isRefused("tcp", conn.RemoteAddr().String())
	}
	echoes(t, kept, 1<<20)
	s.guestHas("its stub", func(n protocol.Network) bool { return n.Filtered && len(n.Resolvers) == 1 })
}

func TestAThousandEndlessRequests(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSites(t, must(egress.Parse([]string{"one.test"})), false)
	var idle []net.Conn
	for range 1000 {
		conn := must(s.guest.dial("tcp", "203.0.113.1:80"))
		must(io.WriteString(conn, "GET / HTTP/1.1\r\n"+strings.Repeat("a:\n", 10000)))
		idle = append(idle, conn)
	}
	s.gets(s.connect("203.0.113.1:80"), "one.test", true)
	for _, conn := range idle {
		check(t, conn.SetDeadline(time.Now().Add(patience)))
		must(io.WriteString(conn, strings.Repeat("a:\n", 1000)))
		if answer, _ := io.ReadAll(conn); !strings.HasPrefix(string(answer), "HTTP/1.1 403") {
			t.Fatalf("an endless head got %q", answer)
		}
	}
}

func TestNarrowingBeforeTheStart(t *testing.T) {
	if !isolated(t) {
		return
	}
	s := newSandbox(t, nil)
	check(t, s.Narrow(t.Context(), []string{"203.0.113.1"}, must(RefusalSocket())))
	s.plugInternet()
	s.join(JoinOptions{})
	s.world.echo(":22")
	s.guest.reaches(t, "tcp", "203.0.113.1:22", 100)
	s.isDenied("203.0.113.2:22")
}
