// Package socketrelay gives containers Unix sockets that lead to sockets of the host.
package socketrelay

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/guest/internal/connlimit"
	"github.com/csbx/csbx/pkg/protocol"
)

// Listeners stand for sockets of the host.
type Listeners struct {
	// waiting has those whose stream is yet to come, by socketKey.
	waiting sync.Map
}

type socketKey struct {
	process protocol.ProcessID
	index   int
}

// Mount makes a container's sockets in dir. It adds mounts to the spec, so no index in
// the request holds after it.
func (l *Listeners) Mount(request *protocol.CreateRequest, dir string, onRelease func(undo func() error)) error {
	spec := request.Spec
	for i, socket := range slices.Backward(request.Sockets) {
		source, key := path.Join(dir, "socket"+strconv.Itoa(i)), socketKey{request.Attachment.Process, i}
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: source})
		if err != nil {
			return err
		}
		l.waiting.Store(key, listener)
		onRelease(func() error { l.waiting.Delete(key); listener.Close(); return nil })
		if err := errors.Join(os.Chown(source, int(socket.UID), int(socket.GID)), os.Chmod(source, os.FileMode(socket.Mode))); err != nil {
			return err
		}
		if socket.Below == "" {
			spec.Mounts[socket.Mount].Source = source
			continue
		}
		// Right after its folder, so that a later mount hides it as it would the real one.
		spec.Mounts = slices.Insert(spec.Mounts, socket.Mount+1, specs.Mount{
			Type: "bind", Source: source, Destination: path.Join(spec.Mounts[socket.Mount].Destination, socket.Below), Options: []string{"bind"},
		})
	}
	return nil
}

// Serve leads a listener's connections to the host, until either is gone.
func (l *Listeners) Serve(process protocol.ProcessID, stream net.Conn) {
	index, err := protocol.Read[int](stream)
	found, _ := l.waiting.LoadAndDelete(socketKey{process, index})
	listener, ok := found.(*net.UnixListener)
	if err == nil && !ok {
		err = fmt.Errorf("%w, or has no socket %d", protocol.ErrNotRunning, index)
	}
	if protocol.Write(stream, protocol.Answer(err)) != nil || err != nil {
		return
	}
	defer listener.Close()
	session, err := protocol.GuestSession(stream)
	if err != nil {
		return
	}
	defer session.Close()
	go func() {
		<-session.CloseChan()
		listener.Close() // From now on the socket refuses connections.
	}()
	connlimit.Serve(connlimit.New(protocol.MaxSocketConnections, silenceGrace), listener.AcceptUnix, func(conn *net.UnixConn, slot *connlimit.Slot) {
		if stream, err := session.Open(); err != nil {
			conn.Close()
		} else {
			protocol.JoinSocket(conn, noticingUse{stream, sync.OnceFunc(slot.Busy)})
		}
	})
}

// silenceGrace is how long a connection that has carried nothing may keep another
// waiting. One that has been used may be waiting for news, and is never closed.
const silenceGrace = 5 * time.Second

// noticingUse calls used when anything crosses a stream.
type noticingUse struct {
	net.Conn
	used func()
}

func (n noticingUse) Read(buffer []byte) (int, error) {
	defer n.used()
	return n.Conn.Read(buffer)
}

func (n noticingUse) Write(data []byte) (int, error) {
	n.used()
	return n.Conn.Write(data)
}
