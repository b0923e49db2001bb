package monitor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/yamux"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// These are the kinds of stream that the monitor answers itself.
	streamStart  protocol.StreamKind = "start"
	streamNarrow protocol.StreamKind = "narrow"
	streamSave   protocol.StreamKind = "save"

	// maxGuestStreams bounds the streams that a guest can have open.
	maxGuestStreams = 64
	headerPatience  = 30 * time.Second
	startPatience   = 5 * time.Minute
)

// Start tells a monitor, on a connection to its socket, that the first
// container is about to start. Every engine has filled the network namespace
// by then, so this is when the guest gets its network.
func Start(conn io.ReadWriter, options network.JoinOptions) error {
	if err := errors.Join(protocol.Write(conn, protocol.Header{Kind: streamStart}), protocol.Write(conn, options)); err != nil {
		return err
	}
	return awaitResult(conn)
}

func (m *monitor) serveHost(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			m.lose(fmt.Errorf("accept on the monitor's socket: %w", err))
			return
		}
		go func() {
			defer conn.Close()
			switch header, err := protocol.Read[protocol.Header](conn); {
			case err != nil:
			case header.Kind == streamStart:
				m.joinNetwork(conn)
				m.wallClock.run()
			case header.Kind == streamNarrow:
				_ = protocol.Write(conn, resultOf(m.narrow(conn.(*net.UnixConn)))) // The caller sees the failure.
			case header.Kind == streamSave:
				m.serveSave(conn.(*net.UnixConn))
			default:
				m.leadToGuest(conn, header)
			}
		}()
	}
}

func (m *monitor) leadToGuest(conn net.Conn, header protocol.Header) {
	if header.Kind == protocol.StreamProcess {
		// A new process must see a network that was connected just before it.
		ctx, cancel := context.WithTimeout(context.Background(), startPatience)
		if err := m.network.Sync(ctx); err != nil {
			logrus.Warnf("bring the guest's network up to date: %v", err)
		}
		cancel()
	}
	defer m.streams.add(header.Kind)()
	stream, err := protocol.OpenStream(m.link.Load().session, header)
	if err != nil {
		logrus.Debugf("open a stream to the guest: %v", err)
		return
	}
	splice(conn, stream)
}

func (m *monitor) joinNetwork(conn net.Conn) {
	ctx, cancel := context.WithTimeout(context.Background(), startPatience)
	defer cancel()
	options, err := protocol.Read[network.JoinOptions](conn)
	if err == nil {
		err = m.network.Join(ctx, options)
	}
	_ = protocol.Write(conn, resultOf(err)) // The caller sees the failure, if it is still there.
}

// splice copies both ways until both have ended. When the host's side stops
// reading, the rest is dropped, so that the guest is never held up by it.
func splice(host, guest net.Conn) {
	var copying sync.WaitGroup
	copying.Go(func() {
		_, _ = io.Copy(guest, host)
		guest.Close()
	})
	if _, err := io.Copy(host, guest); err != nil {
		_, _ = io.Copy(io.Discard, guest)
	}
	_ = protocol.CloseWrite(host)
	copying.Wait()
}

// serveGuest serves the streams that the guest opens. A stream is forgotten
// only when both sides have closed it, so one that the guest leaves open keeps
// its slot, and a guest that uses up the slots only stalls its own lookups.
func (m *monitor) serveGuest(session *yamux.Session) {
	slots := make(chan struct{}, maxGuestStreams)
	for {
		slots <- struct{}{}
		stream, err := session.Accept()
		if err != nil {
			if errors.Is(err, protocol.ErrPing) {
				m.lose(err)
			}
			return // The stand-in sees the end of the session too.
		}
		go func() {
			defer func() { <-slots }()
			_ = stream.SetReadDeadline(time.Now().Add(headerPatience))
			header, err := protocol.Read[protocol.Header](stream)
			_ = stream.SetReadDeadline(time.Time{})
			switch {
			case err != nil:
			case header.Kind == protocol.StreamDNS:
				m.network.ServeDNS(stream)
			case header.Kind == protocol.StreamAttempts:
				m.network.ServeAttempts(stream)
			}
			stream.Close()
			_ = stream.SetReadDeadline(time.Time{})
			_, _ = io.Copy(io.Discard, stream)
		}()
	}
}
