package network

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/yamux"
	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

// sandbox is a Network with namespaces in the parts of everything around it:
//
//	world == veth == host (this process) == two taps == guest
type sandbox struct {
	*Network
	t                  *testing.T
	world, host, guest namespace
	hostEnd, guestEnd  *yamux.Session
	denied             chan protocol.Event
	// tap is the VMM's end, which takes a virtio header before each frame.
	tap *os.File

	mu sync.Mutex
	// configured is what the guest was told last.
	configured protocol.Network
	configures int
}

func newSandbox(t *testing.T, policy *egress.Policy, edits ...func(*sandbox, *Config)) *sandbox {
	t.Helper()
	s := &sandbox{t: t, world: newNamespace(t), host: namespace{unit.CurrentNetns()}, guest: newNamespace(t), denied: make(chan protocol.Event, 1000)}
	a, b := net.Pipe()
	s.hostEnd, s.guestEnd = must(protocol.HostSession(a)), must(protocol.GuestSession(b))
	config := Config{
		ProxyUser:  65534,
		OnLost:     func(err error) { panic(err) },
		Policy:     policy,
		OpenStream: func(protocol.StreamKind) (net.Conn, error) { return s.hostEnd.Open() },
		Configure:  s.configureGuest,
		OnDenied:   func(event protocol.Event) { s.denied <- event },
	}
	for _, edit := range edits {
		edit(s, &config)
	}
	s.Network = must(Open(config))
	go func() {
		for {
			go s.ServeDNS(must(s.hostEnd.Accept()))
		}
	}()

	// The two taps pass virtio headers to each other, as a VMM does, so
	// checksums and segmentation are left undone on the way.
	s.tap = must(OpenTap())
	taps := [2]*os.File{s.tap}
	s.guest.Do(func() { taps[1] = must(attachTap(0)) })
	s.guest.IP(t, "link set "+TapName+" name nic addrgenmode none arp off mtu 9000", "link set nic up")
	for i, tap := range taps {
		check(t, unix.IoctlSetInt(int(tap.Fd()), unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4|unix.TUN_F_TSO6))
		go func() {
			for frame := make([]byte, 1<<17); ; {
				size, err := tap.Read(frame)
				if err != nil {
					return
				}
				_, _ = taps[1-i].Write(frame[:size])
			}
		}()
	}
	return s
}

// configureGuest only adds, which is all that these tests need of a guest.
func (s *sandbox) configureGuest(_ context.Context, wanted protocol.Network) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var commands []string
	for _, i := range wanted.Interfaces {
		if !slices.ContainsFunc(s.configured.Interfaces, func(old protocol.Interface) bool { return old.MAC == i.MAC }) {
			commands = append(commands,
				fmt.Sprintf("link add %s link nic address %s mtu %d type macvlan mode private", i.Name, net.HardwareAddr(i.MAC[:]), i.MTU),
				fmt.Sprintf("link set %s addrgenmode none arp %s", i.Name, map[bool]string{true: "off", false: "on"}[wanted.Filtered]),
				fmt.Sprintf("link set %s up", i.Name))
		}
		if wanted.Filtered {
			commands = append(commands, fmt.Sprintf("link set %s arp off", i.Name))
		}
		for _, address := range i.Addresses {
			commands = append(commands, fmt.Sprintf("address replace %s dev %s %s", address, i.Name, map[bool]string{true: "nodad"}[address.Addr().Is6()]))
		}
	}
	for _, route := range wanted.Routes {
		if route.Gateway.IsValid() {
			commands = append(commands, fmt.Sprintf("route replace %s via %s dev %s", route.Destination, route.Gateway, route.Interface))
		} else if route.Destination.Bits() == 0 {
			commands = append(commands, fmt.Sprintf("route replace %s dev %s", route.Destination, route.Interface))
		}
	}
	s.guest.IP(s.t, commands...)
	s.configured = wanted
	s.configures++
	return nil
}

// guestHas waits until the guest has been told a network that satisfies ok.
func (s *sandbox) guestHas(what string, ok func(protocol.Network) bool) {
	s.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(5 * time.Millisecond) {
		s.mu.Lock()
		configured := s.configured
		s.mu.Unlock()
		if ok(configured) {
			return
		}
		if time.Now().After(deadline) {
			s.t.Fatalf("the guest did not get %s: %+v", what, configured)
		}
	}
}

// plug does what an engine does for network number n. The container is
// 10.0.n.2 and fd00:n::2 on ethn, and the world is 1 on worldn.
func (s *sandbox) plug(n int) {
	s.t.Helper()
	s.host.IP(s.t, fmt.Sprintf("link add eth%d address 02:00:00:00:0%[1]d:02 mtu 1400 type veth peer name world%[1]d mtu 1400 netns /proc/%d/fd/%d",
		n, os.Getpid(), s.world.Fd()))
	for end, side := range map[int]namespace{1: s.world, 2: s.host} {
		device := fmt.Sprint(map[int]string{1: "world", 2: "eth"}[end], n)
		// With no address of its own making, a link is silent when left alone.
		side.IP(s.t, "link set "+device+" addrgenmode none",
			fmt.Sprintf("address add 10.0.%d.%d/24 dev %s", n, end, device),
			fmt.Sprintf("address add fd00:%d::%d/64 dev %s nodad", n, end, device),
			"link set "+device+" up")
	}
	// Asking for a link makes the kernel take note of its carrier now.
	s.world.IP(s.t, fmt.Sprintf("link show world%d", n))
	s.host.IP(s.t, fmt.Sprintf("link show eth%d", n))
}

// plugInternet adds network 0, and behind its gateway the hosts 1 to 3 of
// 203.0.113.0/24 and 2001:db8::/64.
func (s *sandbox) plugInternet() {
	s.t.Helper()
	s.plug(0)
	s.host.IP(s.t, "route add default via 10.0.0.1", "route add default via fd00::1")
	for host := 1; host <= 3; host++ {
		s.world.IP(s.t, fmt.Sprintf("address add 203.0.113.%d/32 dev lo", host), fmt.Sprintf("address add 2001:db8::%d/128 dev lo nodad", host))
	}
}

// join has only the one capability that the monitor keeps.
func (s *sandbox) join(options JoinOptions) {
	s.t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var all [2]unix.CapUserData
	check(s.t, unix.Capget(&header, &all[0]))
	least := all
	least[0].Effective, least[1].Effective = 1<<unix.CAP_NET_ADMIN, 0
	configure := s.config.Configure
	s.config.Configure = func(ctx context.Context, wanted protocol.Network) error {
		result := make(chan error)
		go func() { result <- configure(ctx, wanted) }()
		return <-result
	}
	check(s.t, unix.Capset(&header, &least[0]))
	err := s.Join(context.Background(), options)
	check(s.t, unix.Capset(&header, &all[0]))
	check(s.t, err)
}

// useResolvers replaces those that the sandbox has joined with.
func (s *sandbox) useResolvers(resolvers ...netip.Addr) {
	s.Network.mu.Lock()
	s.options.Resolvers = resolvers
	s.Network.mu.Unlock()
	check(s.t, s.Sync(s.t.Context()))
}

// serveForwards plays the agent's part in port forwarding.
func (s *sandbox) serveForwards() {
	for open := map[uint64]net.Conn{}; ; {
		stream := must(s.guestEnd.Accept())
		asked := must(protocol.Read[protocol.ForwardRequest](stream))
		if aborted := open[asked.Abort]; aborted != nil {
			must(0, protocol.Write(stream, protocol.ForwardReply{}))
			_, _ = aborted.Close(), stream.Close()
			continue
		}
		conn, err := s.guest.dial("tcp", fmt.Sprint("127.0.0.1:", asked.Port))
		if must(0, protocol.Write(stream, protocol.ForwardReply{Connected: err == nil})); err == nil {
			must(0, conn.SetDeadline(time.Time{}))
			open[asked.ID] = conn
			go protocol.Splice(conn.(*net.TCPConn), stream)
		}
	}
}

var testAsker = protocol.Asker{PID: 7, Command: "curl"}

// query asks as the guest's stub does.
func (s *sandbox) query(request protocol.NameQuery, name string, kind uint16) (*dns.Msg, error) {
	stream := must(s.guestEnd.Open())
	defer stream.Close()
	check(s.t, stream.SetDeadline(time.Now().Add(patience)))
	check(s.t, protocol.Write(stream, request))
	_ = protocol.WriteDNS(stream, must(new(dns.Msg).SetQuestion(name, kind).Pack()))
	verdict, err := protocol.Read[protocol.NameVerdict](stream)
	if err != nil {
		return nil, err
	}
	if verdict.Denied {
		check(s.t, protocol.Write(stream, testAsker))
	}
	var reply dns.Msg
	return &reply, reply.Unpack(must(protocol.ReadDNS(stream)))
}

// resolves checks that name has exactly one address.
func (s *sandbox) resolves(request protocol.NameQuery, name, address string) {
	s.t.Helper()
	kind := dns.TypeA
	if netip.MustParseAddr(address).Is6() {
		kind = dns.TypeAAAA
	}
	reply, err := s.query(request, name, kind)
	if err != nil || len(reply.Answer) != 1 || addressIn(reply.Answer[0]).String() != address {
		s.t.Fatalf("%s does not resolve to %s: %v\n%v", name, address, err, reply)
	}
}

// reports waits for the next denial.
func (s *sandbox) reports(want protocol.Event) {
	s.t.Helper()
	for deadline := time.After(patience); ; s.Flush() {
		select {
		case got := <-s.denied:
			if got != want {
				s.t.Fatalf("reported %+v, want %+v", got, want)
			}
			return
		case <-time.After(5 * time.Millisecond):
		case <-deadline:
			s.t.Fatalf("%+v was not reported", want)
		}
	}
}

// serveDNS runs a resolver, over UDP and TCP.
func (n namespace) serveDNS(address string, handler dns.HandlerFunc) {
	n.Do(func() {
		for _, server := range []*dns.Server{
			{Handler: handler, PacketConn: must(net.ListenPacket("udp", address))},
			{Handler: handler, Listener: must(net.Listen("tcp", address))},
		} {
			go func() { _ = server.ActivateAndServe() }()
		}
	})
}

// zone answers from records in the form of a zone file.
func zone(records ...string) dns.HandlerFunc {
	return func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		for _, text := range records {
			record := must(dns.NewRR(text))
			if record.Header().Name == query.Question[0].Name && record.Header().Rrtype == query.Question[0].Qtype {
				reply.Answer = append(reply.Answer, record)
			}
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(dns.MinMsgSize)
		}
		_ = w.WriteMsg(reply)
	}
}
