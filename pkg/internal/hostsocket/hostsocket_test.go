package hostsocket

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

const patience = time.Minute

func TestMain(m *testing.M) {
	helper.Dispatch()
	m.Run()
}

var check = unit.Check

// rig is a server, and the guest's end of a helper's stream.
type rig struct {
	*testing.T
	server *net.UnixListener
	guest  *yamux.Session
}

func newRig(t *testing.T) *rig {
	if os.Geteuid() != 0 {
		t.Skip("confining a process takes root")
	}
	r, path := &rig{T: t}, t.TempDir()+"/s"
	var err error
	r.server, err = net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	check(t, err)
	near, far := r.pair()
	r.guest, err = protocol.GuestSession(near)
	check(t, err)
	socket, err := Open(path)
	check(t, err)
	defer socket.Close()
	var pid int
	check(t, Start(helper.Options{Adopt: func(started int) error { pid = started; return nil }}, Config{Path: path, User: 1 << 30}, socket, far))
	forwarder, err := hostproc.Identify(pid)
	check(t, errors.Join(err, far.Close()))
	t.Cleanup(func() {
		r.guest.Close()
		r.server.Close()
		if !forwarder.AwaitExit(patience) {
			t.Error("the forwarder has outlived its stream")
		}
	})
	return r
}

func (r *rig) pair() (near, far *net.UnixConn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(r.T, err)
	near, nearErr := helper.UnixConn(os.NewFile(uintptr(fds[0]), "near"))
	far, farErr := helper.UnixConn(os.NewFile(uintptr(fds[1]), "far"))
	check(r.T, errors.Join(nearErr, farErr, near.SetDeadline(time.Now().Add(patience))))
	r.Cleanup(func() { near.Close() })
	return near, far
}

// dial does what the agent does for a workload's connection.
func (r *rig) dial() *net.UnixConn {
	client, accepted := r.pair()
	stream, err := r.guest.Open()
	check(r.T, err)
	go protocol.JoinSocket(accepted, stream)
	return client
}

func (r *rig) accept(patience time.Duration) (*net.UnixConn, error) {
	check(r.T, r.server.SetDeadline(time.Now().Add(patience)))
	conn, err := r.server.AcceptUnix()
	if err == nil {
		r.Cleanup(func() { conn.Close() })
		err = conn.SetDeadline(time.Now().Add(time.Minute))
	}
	return conn, err
}

func (r *rig) connect() (client, server *net.UnixConn) {
	client = r.dial()
	server, err := r.accept(patience)
	check(r.T, err)
	return client, server
}

func TestEachHalfEndsOnItsOwn(t *testing.T) {
	r, data := newRig(t), make([]byte, 3<<20)
	rand.Read(data)
	client, server := r.connect()
	for _, way := range [][2]*net.UnixConn{{client, server}, {server, client}} {
		go func() {
			_, _ = way[0].Write(data) // The reader sees a failure.
			_ = way[0].CloseWrite()
		}()
		if got, err := io.ReadAll(way[1]); err != nil || !bytes.Equal(got, data) {
			t.Fatalf("got %d bytes, and %v", len(got), err)
		}
	}
}

func TestACloseReachesAPeerThatOnlyWrites(t *testing.T) {
	r := newRig(t)
	for _, clientCloses := range []bool{true, false} {
		writer, closer := r.connect()
		if clientCloses {
			writer, closer = closer, writer
		}
		_, err := closer.Write([]byte("last words"))
		check(t, errors.Join(err, closer.Close()))
		for err == nil {
			_, err = writer.Write(make([]byte, 4096))
		}
		if got, _ := io.ReadAll(writer); errors.Is(err, os.ErrDeadlineExceeded) || string(got) != "last words" {
			t.Errorf("the writer got %q, and %v", got, err)
		}
	}
}

func TestAGuestHasOnlySoManyConnections(t *testing.T) {
	r := newRig(t)
	var client *net.UnixConn
	for range protocol.MaxSocketConnections {
		client, _ = r.connect()
	}
	r.dial()
	if _, err := r.accept(200 * time.Millisecond); err == nil {
		t.Fatal("one more reached the server")
	}
	client.Close()
	_, err := r.accept(patience)
	check(t, err)
}

func TestAConnectionEndsOnABadChunkOrWithNoServer(t *testing.T) {
	r := newRig(t)
	stream, err := r.guest.Open()
	check(t, err)
	_, err = stream.Write([]byte("\xff\xffdata"))
	check(t, err)
	server, err := r.accept(patience)
	check(t, err)
	r.server.Close()
	for _, conn := range []net.Conn{server, r.dial()} {
		if got, err := io.ReadAll(conn); err != nil || len(got) > 0 {
			t.Errorf("got %q, and %v", got, err)
		}
	}
}

func TestOpenTakesOnlyTheSocketThatWasChecked(t *testing.T) {
	dir := t.TempDir()
	check(t, errors.Join(
		unix.Mknod(dir+"/s", unix.S_IFSOCK|0o600, 0), unix.Mknod(dir+"/other", unix.S_IFSOCK|0o600, 0), os.Link(dir+"/other", dir+"/twin"),
		os.Symlink("s", dir+"/link"), os.Symlink(".", dir+"/way"),
	))
	for name, want := range map[string]string{"link": "too many levels", "way/s": "too many levels", "twin": "second name", ".": "no longer a socket"} {
		if _, err := Open(dir + "/" + name); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}

func TestTheServerSeesTheLeastThatItsModeAdmits(t *testing.T) {
	const sandbox, owner, group = 9, 1, 2
	for mode, want := range map[uint32][2]int{0o600: {owner, sandbox}, 0o755: {owner, sandbox}, 0o660: {sandbox, group}, 0o666: {sandbox, sandbox}} {
		if got := identity(unix.Stat_t{Mode: mode, Uid: owner, Gid: group}, sandbox); [2]int{got.UID, got.GID} != want {
			t.Errorf("%o: got %v, want %v", mode, got, want)
		}
	}
}
