package main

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

// hostSockets are the listeners that stand for sockets of the host.
type hostSockets struct {
	mu sync.Mutex
	// waiting has those whose stream is yet to come.
	waiting map[socketKey]*net.UnixListener
}

type socketKey struct {
	process protocol.ProcessID
	index   int
}

func (h *hostSockets) put(key socketKey, listener *net.UnixListener) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.waiting == nil {
		h.waiting = map[socketKey]*net.UnixListener{}
	}
	h.waiting[key] = listener
}

func (h *hostSockets) take(key socketKey) *net.UnixListener {
	h.mu.Lock()
	defer h.mu.Unlock()
	defer delete(h.waiting, key)
	return h.waiting[key]
}

// mountSockets adds mounts to the spec, so no index in the request holds after it.
func (c *container) mountSockets(request *protocol.CreateRequest) error {
	spec := request.Spec
	for i, socket := range slices.Backward(request.Sockets) {
		source, key := path.Join(c.dir, "socket"+strconv.Itoa(i)), socketKey{request.Attachment.Process, i}
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: source})
		if err != nil {
			return err
		}
		c.sandbox.sockets.put(key, listener)
		c.onRelease(func() error { c.sandbox.sockets.take(key); listener.Close(); return nil })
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

// serve leads a listener's connections to the host, until either is gone.
func (h *hostSockets) serve(process protocol.ProcessID, stream net.Conn) {
	defer discard(stream)
	defer stream.Close()
	index, err := protocol.Read[int](stream)
	listener := h.take(socketKey{process, index})
	if err == nil && listener == nil {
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
	for limit := connlimit.New(protocol.MaxSocketConnections, silenceGrace); ; {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(time.Second) // Memory or descriptors are short, and no event tells of more.
			continue
		}
		slot := limit.Admit(conn)
		go func() {
			defer slot.Release()
			if stream, err := session.Open(); err != nil {
				conn.Close()
			} else {
				protocol.JoinSocket(conn, noticingUse{stream, sync.OnceFunc(slot.Busy)})
			}
		}()
	}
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
