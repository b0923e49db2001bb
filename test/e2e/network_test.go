package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// netns is a network namespace that a test made.
type netns struct {
	t    *testing.T
	file *os.File
}

// onOwnThread keeps a change of namespace from the rest of the test.
func onOwnThread(t *testing.T, work func() error) {
	t.Helper()
	runtime.LockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	fixture.Check(t, err)
	defer home.Close()
	err = work()
	fixture.Check(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
	runtime.UnlockOSThread()
	fixture.Check(t, err)
}

func newNetns(t *testing.T) netns {
	t.Helper()
	n := netns{t: t}
	onOwnThread(t, func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			n.file, err = os.Open("/proc/thread-self/ns/net")
		}
		return err
	})
	t.Cleanup(func() { n.file.Close() })
	n.ip("link set lo up")
	return n
}

func (n netns) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.file.Fd()) }

func (n netns) do(work func() error) {
	n.t.Helper()
	onOwnThread(n.t, func() error {
		if err := unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return work()
	})
}

// ip runs commands of ip(8), and returns what they print.
func (n netns) ip(commands ...string) string {
	n.t.Helper()
	return n.run("sh", "-c", `echo "$0" | ip -batch -`, strings.Join(commands, "\n"))
}

// run returns what a program prints in the namespace.
func (n netns) run(program string, args ...string) string {
	n.t.Helper()
	var output []byte
	n.do(func() (err error) {
		if output, err = exec.Command(program, args...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s %q: %w: %s", program, args, err, output)
		}
		return nil
	})
	return string(output)
}

// serveNames runs a resolver on UDP.
func (n netns) serveNames(address string, handler dns.HandlerFunc) {
	n.do(func() error {
		conn, err := net.ListenPacket("udp", address)
		if err == nil {
			n.t.Cleanup(func() { conn.Close() })
			go func() { _ = dns.ActivateAndServe(nil, conn, handler) }()
		}
		return err
	})
}

// zone answers from records in the form of a zone file.
func zone(records ...string) dns.HandlerFunc {
	return func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		for _, text := range records {
			record, _ := dns.NewRR(text)
			if header, question := record.Header(), query.Question[0]; header.Name == question.Name && header.Rrtype == question.Qtype {
				reply.Answer = append(reply.Answer, record)
			}
		}
		_ = w.WriteMsg(reply)
	}
}

// testHosts is the zone of the world's resolver.
var testHosts = zone("web.test. A 203.0.113.1", "web6.test. AAAA 2001:db8::1", "secret.test. A 203.0.113.2")

// serve gives a server, in the background, a listener that lasts for the test.
func (n netns) serve(address string, server func(net.Listener) error) {
	var listener net.Listener
	n.do(func() (err error) {
		listener, err = net.Listen(map[bool]string{false: "tcp4", true: "tcp6"}[address[0] == '['], address)
		return err
	})
	n.t.Cleanup(func() { listener.Close() })
	go func() { _ = server(listener) }()
}

// sayHello serves HTTP.
func (n netns) sayHello(addresses ...string) {
	hello := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello\n") })
	for _, address := range addresses {
		n.serve(address, (&http.Server{Handler: hello}).Serve)
	}
}

// wiring is a container's namespace, filled as CNI does, and a world around it.
type wiring struct{ container, world netns }

// wire is wireOnly, with a world that says "hello" on ports 80 and 81.
func wire(t *testing.T, b *fixture.Bundle, resolver string) wiring {
	t.Helper()
	w := wireOnly(t, b, resolver)
	w.world.sayHello("0.0.0.0:80", "0.0.0.0:81", "[::]:80", "[::]:81")
	return w
}

// wireOnly gives the bundle network 0. Behind its gateway are the hosts 1 and 2
// of 203.0.113.0/24 and 2001:db8::/64.
func wireOnly(t *testing.T, b *fixture.Bundle, resolver string) wiring {
	t.Helper()
	w := wiring{newNetns(t), newNetns(t)}
	w.plug(0)
	w.container.ip("route add default via 10.0.0.1", "route add default via fd00::1")
	w.world.ip("address add 203.0.113.1 dev lo", "address add 203.0.113.2 dev lo",
		"address add 2001:db8::1 dev lo nodad", "address add 2001:db8::2 dev lo nodad")
	b.Join(specs.NetworkNamespace, w.container.path())
	resolvConf := filepath.Join(b.Dir, "resolv.conf")
	fixture.WriteFile(t, resolvConf, "nameserver "+resolver+"\n", 0o644)
	b.Bind(resolvConf, "/etc/resolv.conf")
	return w
}

// rewire gives a clone network n, with the world's two IPv4 hosts on port 80.
func rewire(t *testing.T, clone *fixture.Bundle, n int) {
	w := wiring{newNetns(t), newNetns(t)}
	w.plug(n)
	w.container.ip(fmt.Sprintf("route add default via 10.0.%d.1", n))
	w.world.ip("address add 203.0.113.1 dev lo", "address add 203.0.113.2 dev lo")
	w.world.sayHello("0.0.0.0:80")
	clone.Join(specs.NetworkNamespace, w.container.path())
}

// plug adds network n, where the container is 10.0.n.2 and fd00:n::2, and the world is 1.
func (w wiring) plug(n int) {
	w.container.ip(fmt.Sprintf("link add eth%d address 02:00:00:00:0%[1]d:02 mtu 1400 type veth peer name world%[1]d mtu 1400 netns %s",
		n, w.world.path()))
	for i, side := range []netns{w.world, w.container} {
		device := fmt.Sprint([]string{"world", "eth"}[i], n)
		side.ip("link set "+device+" addrgenmode none", fmt.Sprintf("address add 10.0.%d.%d/24 dev %s", n, i+1, device),
			fmt.Sprintf("address add fd00:%d::%d/64 dev %s nodad", n, i+1, device), "link set "+device+" up")
	}
}

func TestNetwork(t *testing.T) {
	b := fixture.Shell(t, "mkdir /www; seq 200000 >/www/index.html; httpd -p 8080 -h /www; echo serving; exec sleep 86400")
	w := wire(t, b, "127.0.0.11")
	w.container.serveNames("127.0.0.11:53", testHosts)
	b.Start().AwaitOutput("serving")

	expect(t, b.Exec(`cat /sys/class/net/eth0/address /sys/class/net/eth0/mtu; ls /sys/class/net
		wget -qO- http://web.test/ http://web6.test/`),
		fixture.Result{Stdout: "02:00:00:00:00:02\n1400\neth0\nlo\nhello\nhello\n"})

	w.plug(1)
	expect(t, b.Exec("wget -qO- http://10.0.1.1/ http://[fd00:1::1]/"), fixture.Result{Stdout: "hello\nhello\n"})
	for _, address := range []string{"10.0.0.2:8080", "[fd00::2]:8080", "10.0.1.2:8080"} {
		var conn net.Conn
		w.world.do(func() (err error) { conn, err = net.DialTimeout("tcp", address, fixture.Patience); return err })
		fixture.Check(t, conn.SetDeadline(time.Now().Add(fixture.Patience)))
		_, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
		fixture.Check(t, err)
		if page, err := io.ReadAll(conn); err != nil || !strings.HasSuffix(string(page), fixture.Seq(200000)) {
			t.Errorf("%s sent %d bytes, not its page: %v", address, len(page), err)
		}
		conn.Close()
	}

	w.container.ip("link delete eth1")
	expect(t, b.Exec("ls /sys/class/net"), fixture.Result{Stdout: "eth0\nlo\n"})
	b.Must("delete", "--force", b.ID)
	if links := w.container.ip("link"); strings.Contains(links, "csbx") {
		t.Errorf("the tap outlived its sandbox:\n%s", links)
	}
}
