package network

import (
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/csbx/csbx/pkg/internal/network/checker"
	"github.com/csbx/csbx/pkg/internal/network/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

// inquiryTimeout bounds the guest's answer to a [protocol.Inquiry].
const inquiryTimeout = 30 * time.Second

// startChecker needs root and /proc.
func (n *Network) startChecker() (err error) {
	if n.front, err = makeFront(); err != nil {
		return err
	}
	n.held, n.rules.front = append(n.held, n.front), n.front.device
	err = Enter(n.config.Uplink, func() (err error) {
		n.checker, err = checker.Start(checker.Config{Listeners: n.front.listeners, User: n.config.CheckerUser, Judge: n.judge})
		return err
	})
	if err != nil {
		return err
	}
	n.held = append(n.held, n.checker)
	if n.config.Uplink != "" {
		n.exchange = n.checker.Exchange
	}
	go func() { n.config.OnLost(n.checker.Wait()) }()
	return nil
}

// judge answers the checker. It reports a denial while the process still waits.
func (n *Network) judge(question checker.Question) []netip.Addr {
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
	if stream, err := n.inquire(protocol.Inquiry{Port: port}); err == nil {
		defer stream.Close()
		asker, _ = protocol.Read[protocol.Asker](stream)
	}
	return asker
}

func (n *Network) inquire(inquiry protocol.Inquiry) (net.Conn, error) {
	stream, err := n.config.OpenStream(protocol.StreamInquiry)
	if err != nil {
		return nil, err
	}
	if err = stream.SetDeadline(time.Now().Add(inquiryTimeout)); err == nil {
		err = protocol.Write(stream, inquiry)
	}
	if err != nil {
		stream.Close()
		return nil, err
	}
	return stream, nil
}
