package network

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/network/proxy"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// answerTimeout bounds the guest's answer to an inquiry, and its attempt to connect a forward.
	answerTimeout = 30 * time.Second
	// maxHeld bounds the connections that a guest can have the host look at.
	maxHeld = 1 << 16
)

// startProxy needs root and /proc.
func (n *Network) startProxy() (err error) {
	if n.proxyNet, err = makeProxyNet(); err != nil {
		return err
	}
	n.held, n.rules.proxyNet = append(n.held, n.proxyNet), n.proxyNet.device
	n.proxy, err = proxy.Start(proxy.Config{
		Listeners: n.proxyNet.listeners, Uplink: n.config.Uplink, User: n.config.ProxyUser, Authorize: n.authorize, Held: n.heldByGuest,
	})
	if err != nil {
		return err
	}
	n.held = append(n.held, n.proxy)
	if n.config.Uplink != "" {
		n.exchange = n.proxy.Exchange
	}
	go func() { n.config.OnLost(n.proxy.Wait()) }()
	return nil
}

// authorize answers the proxy. It reports a denial while the process still waits.
func (n *Network) authorize(question proxy.Question) []netip.Addr {
	to := question.To
	name, err := egress.ParseName(question.Name)
	if err != nil && question.Name != "" || !to.IsValid() || to.Addr().Zone() != "" {
		return nil
	}
	addresses := n.rules.reach(to, name)
	if len(addresses) > 0 || !question.Report {
		return addresses
	}
	kind, detail := protocol.EventName, string(name)
	if name == "" {
		kind, detail = protocol.EventAddress, destination(to).String()
	} else if len(n.rules.policy().Ports(name)) > 0 {
		detail = fmt.Sprintf("%s (at %s, which is not allowed by that name)", name, to)
	}
	if n.denials.isNew(kind, detail) {
		n.denials.report(newEvent(kind, detail, n.holderOf(question.From.Port())))
	}
	return nil
}

// holderOf returns the guest's process with a TCP port, if the guest says.
func (n *Network) holderOf(port uint16) (asker protocol.Asker) {
	if stream, err := tellGuest(n, protocol.StreamInquiry, protocol.Inquiry{Port: port}); err == nil {
		defer stream.Close()
		asker, _ = protocol.Read[protocol.Asker](stream)
	}
	return asker
}

// heldByGuest returns the connections that the guest says its processes have open.
func (n *Network) heldByGuest() (held []protocol.Connection, err error) {
	stream, err := tellGuest(n, protocol.StreamInquiry, protocol.Inquiry{})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	for range maxHeld {
		open, err := protocol.Read[protocol.Connection](stream)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return held, err
		}
		// A zone could be of any length.
		if open.Local.Addr().Zone() == "" && open.Remote.Addr().Zone() == "" {
			held = append(held, open)
		}
	}
	return held, nil
}

// tellGuest opens a stream that has a deadline, and sends its first message.
func tellGuest[Message any](n *Network, kind protocol.StreamKind, message Message) (net.Conn, error) {
	stream, err := n.config.OpenStream(kind)
	if err != nil {
		return nil, err
	}
	if err = stream.SetDeadline(time.Now().Add(answerTimeout)); err == nil {
		err = protocol.Write(stream, message)
	}
	if err != nil {
		stream.Close()
		return nil, err
	}
	return stream, nil
}
