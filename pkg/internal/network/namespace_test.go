package network

import (
	"bytes"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/test/unit"
)

// patience bounds every wait. Nothing should come near it.
const patience = 30 * time.Second

func deadline() time.Time { return time.Now().Add(patience) }

func TestMain(m *testing.M) {
	helper.Dispatch()
	os.Exit(m.Run())
}

const isolatedVariable = "CSBX_TEST_ISOLATED"

// isolated runs the test again in a process with a new network namespace,
// which plays the container's. It returns true in that process only.
func isolated(t *testing.T) bool {
	t.Helper()
	if os.Getenv(isolatedVariable) == t.Name() {
		return true
	}
	if os.Getuid() != 0 {
		t.Skip("making network namespaces needs root")
	}
	t.Parallel()
	cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$", "-test.timeout=3m")
	cmd.Env = append(os.Environ(), isolatedVariable+"="+t.Name(), "GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return false
}

func must[Value any](value Value, err error) Value {
	if err != nil {
		panic(err)
	}
	return value
}

var check = unit.Check

// namespace is a network namespace that a test made.
type namespace struct{ unit.Netns }

// newNamespace returns a namespace that lasts as long as the isolated process,
// like the servers in it.
func newNamespace(t *testing.T) namespace {
	return namespace{unit.NewNetns(t)}
}

func (n namespace) dial(transport, address string) (conn net.Conn, err error) {
	n.Do(func() { conn, err = net.DialTimeout(transport, address, patience) })
	if err == nil {
		err = conn.SetDeadline(deadline())
	}
	return conn, err
}

// serve handles each TCP connection to address on a goroutine of its own.
func (n namespace) serve(address string, handle func(net.Conn)) {
	var listener net.Listener
	n.Do(func() { listener = must(net.Listen("tcp", address)) })
	go func() {
		for {
			go handle(must(listener.Accept()))
		}
	}()
}

// echo serves TCP and UDP at address, and sends back what it gets.
func (n namespace) echo(address string) {
	n.serve(address, func(conn net.Conn) {
		_, _ = io.Copy(conn, conn)
		_ = conn.Close()
	})
	var packets net.PacketConn
	n.Do(func() { packets = must(net.ListenPacket("udp", address)) })
	go func() {
		for buffer := make([]byte, 1<<16); ; {
			if size, from, err := packets.ReadFrom(buffer); err == nil {
				_, _ = packets.WriteTo(buffer[:size], from)
			}
		}
	}()
}

// reaches checks that size bytes go to an echo server and come back.
func (n namespace) reaches(t *testing.T, transport, address string, size int) {
	t.Helper()
	conn, err := n.dial(transport, address)
	check(t, err)
	defer conn.Close()
	echoes(t, conn, size)
}

func echoes(t *testing.T, conn net.Conn, size int) {
	t.Helper()
	sent := bytes.Repeat([]byte("0123456"), size/7+1)[:size]
	go func() { _, _ = conn.Write(sent) }()
	received := make([]byte, size)
	if _, err := io.ReadFull(conn, received); err != nil || !bytes.Equal(sent, received) {
		t.Fatalf("%d bytes did not come back from %s %s: %v", size, conn.RemoteAddr().Network(), conn.RemoteAddr(), err)
	}
}

// packetSocket sends and receives whole frames on a device of the namespace.
func (n namespace) packetSocket(device string) (socket *os.File) {
	const everyProtocol = unix.ETH_P_ALL << 8 // in network byte order
	n.Do(func() {
		fd := must(unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))
		must(0, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20))
		must(0, unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1))
		must(0, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: must(net.InterfaceByName(device)).Index}))
		socket = os.NewFile(uintptr(fd), device)
	})
	return socket
}

// awaitFrame reads a packet socket up to a frame that holds end. Those before it must be harmless.
func awaitFrame(t *testing.T, socket *os.File, end string, harmless func(frame []byte) bool) {
	t.Helper()
	check(t, socket.SetReadDeadline(deadline()))
	for {
		frame := make([]byte, 2048)
		size, err := socket.Read(frame)
		if check(t, err); bytes.Contains(frame, []byte(end)) {
			return
		}
		if !harmless(frame[:size]) {
			t.Errorf("before %q came the frame %x", end, frame[:size])
		}
	}
}

func anyFrame([]byte) bool { return true }

// elements counts the keys in a set of the rules.
func (n namespace) elements(t *testing.T, set string) int {
	t.Helper()
	var listing []byte
	n.Do(func() { listing = must(exec.Command("nft", "list", "set", "netdev", wireTable.Name, set).Output()) })
	return bytes.Count(listing, []byte("expires"))
}
