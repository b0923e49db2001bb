package netconf

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/pkg/protocol"
)

// newCgroup makes an empty cgroup below the test's own.
func newCgroup(t *testing.T) *os.File {
	t.Helper()
	trees := must(mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup2")))
	if len(trees) == 0 {
		t.Skip("no cgroup2 file system is mounted")
	}
	dir := must(os.Open(must(os.MkdirTemp(trees[0].Mountpoint+cgroup.Of(os.Getpid()).Name(), "csbx-test"))))
	t.Cleanup(func() { _, _ = dir.Close(), os.Remove(dir.Name()) })
	return dir
}

func TestAttemptsNameTheirProcess(t *testing.T) {
	const childVariable = "CSBX_TEST_CHILD"
	if os.Getenv(childVariable) != "" {
		// The namespace has no route, so each of these fails.
		for _, address := range []string{"127.0.0.1:1", "192.0.2.1:443", "192.0.2.1:443", "[2001:db8::1]:80"} {
			_, _ = net.Dial("tcp", address)
		}
		for _, to := range [][2]string{{"udp4", "192.0.2.2:123"}, {"udp6", "[2001:db8::2]:123"}} {
			_, _ = must(net.ListenUDP(to[0], nil)).WriteToUDPAddrPort([]byte("?"), netip.MustParseAddrPort(to[1]))
		}
		return
	}
	g := newGuest(t)
	dir := newCgroup(t)
	g.cgroup = cgroup.Dir(dir.Name())
	g.apply(t, protocol.Network{Filtered: true})

	child := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childVariable+"=1")
	child.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(dir.Fd())}
	g.container.Do(func() { check(t, child.Run()) })

	stream := g.accept(t)
	for _, address := range []string{"192.0.2.1:443", "[2001:db8::1]:80", "192.0.2.2:123", "[2001:db8::2]:123"} {
		want := protocol.Attempt{Destination: netip.MustParseAddrPort(address), Asker: protocol.Asker{PID: child.Process.Pid, Command: "exe"}}
		got := must(protocol.Read[protocol.Attempt](stream))
		// The kernel's pids are those of the first pid namespace.
		if must(os.Readlink("/proc/self/ns/pid")) != "pid:[4026531836]" && got.PID > 0 {
			want.PID = got.PID
		}
		if got != want {
			t.Errorf("the host was told %+v, want %+v", got, want)
		}
	}
}

func TestAFlushWaitsUntilTheHostHasTheAttempts(t *testing.T) {
	g, dir := newGuest(t), newCgroup(t)
	listener := must(net.Listen("unix", t.TempDir()+"/host"))
	defer listener.Close()
	g.cgroup, g.openStream = cgroup.Dir(dir.Name()), func(protocol.StreamKind) (net.Conn, error) { return net.Dial("unix", listener.Addr().String()) }
	g.apply(t, protocol.Network{Filtered: true})
	g.FlushAttempts() // With none, it needs no host.

	child := exec.Command("bash", "-c", "! : >/dev/tcp/192.0.2.1/443")
	child.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(dir.Fd())}
	g.container.Do(func() { check(t, child.Run()) })
	var taken atomic.Int32
	go func() {
		stream := must(listener.Accept())
		defer stream.Close()
		time.Sleep(100 * time.Millisecond) // This host is slower than its guest.
		for _, err := protocol.Read[protocol.Attempt](stream); err == nil; _, err = protocol.Read[protocol.Attempt](stream) {
			taken.Add(1)
		}
	}()
	if g.FlushAttempts(); taken.Load() != 1 {
		t.Errorf("the host has %d attempts, want 1", taken.Load())
	}
}
