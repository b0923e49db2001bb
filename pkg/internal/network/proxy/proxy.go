// Package proxy is the egress proxy: a confined process that carries a guest's
// connections once their SNI or Host is allowed. It parses what the guest sends,
// and its parent, which knows the policy, decides.
package proxy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// maxQuestions bounds those that are being answered; further ones wait.
	maxQuestions = 64
	linkPatience = 2 * time.Minute
)

// Question asks whether a connection of the guest's may go on.
type Question struct {
	From, To netip.AddrPort
	// Name is what the connection has stated, if anything.
	Name string
	// Report says that a denial is the connection's doing.
	Report bool
}

// parentRequest is the first message of a stream that the proxy opens. With no
// Question it asks for the list of [Config.Held].
type parentRequest struct {
	Question *Question
}

// order is the first message of a stream that the parent opens. With no
// Resolver it asks for a review, and the answer is an empty order.
type order struct {
	// Resolver is to get the DNS message that follows.
	Resolver netip.AddrPort
	TCP      bool
}

// Config is what a proxy is started with.
type Config struct {
	// Listeners take the guest's connections, each of which has the address that
	// the guest dialled for its local one. They stay the caller's to close.
	Listeners []*os.File
	// Uplink is the path of the network namespace to dial from, if not the caller's.
	Uplink string
	// User is its uid and gid.
	User int
	// Authorize returns the addresses that a connection may be led to, best first.
	// It must take the question for hostile. Calls overlap.
	Authorize func(Question) []netip.Addr
	// Held returns the connections that the guest's processes have open.
	Held func() ([]protocol.Connection, error)
}

// Proxy is a proxy's process, as its parent sees it.
type Proxy struct {
	link    *yamux.Session
	process *helper.Process
}

// Start starts a proxy.
func Start(config Config) (p *Proxy, err error) {
	var options helper.Options
	if config.Uplink != "" {
		if options.Network, err = os.Open(config.Uplink); err != nil {
			return nil, fmt.Errorf("open the network namespace: %w", err)
		}
		defer options.Network.Close()
	}
	p = &Proxy{}
	if p.process, err = program.Start(options, config.User, helper.Files{helper.Listener: config.Listeners}); err != nil {
		return nil, err
	}
	if p.link, err = protocol.HostSession(p.process.Link); err != nil {
		p.process.Kill()
		return nil, err
	}
	go p.answer(config)
	return p, nil
}

func (p *Proxy) answer(config Config) {
	slots := make(chan struct{}, maxQuestions)
	for {
		slots <- struct{}{}
		stream, err := p.link.Accept()
		if err != nil {
			return
		}
		go func() {
			defer func() { <-slots }()
			switch asked, err := protocol.Read[parentRequest](stream); {
			case err != nil:
			case asked.Question != nil:
				_ = protocol.Write(stream, config.Authorize(*asked.Question)) // No answer is a denial.
			default:
				_ = protocol.WriteList(stream, func(add func(protocol.Connection) error) error {
					held, err := config.Held()
					for i := 0; err == nil && i < len(held); i++ {
						err = add(held[i])
					}
					return err
				})
			}
			// A stream is forgotten only when both sides have closed it.
			stream.Close()
			_, _ = io.Copy(io.Discard, stream)
		}()
	}
}

// open returns a stream of the link, on which message has been sent.
func open[Message parentRequest | order](link *yamux.Session, message Message) (net.Conn, error) {
	stream, err := link.Open()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(stream.SetDeadline(time.Now().Add(linkPatience)), protocol.Write(stream, message)); err != nil {
		stream.Close()
		return nil, err
	}
	return stream, nil
}

// Review has each connection authorized anew, and returns when those that are now
// denied have been reset. Only a proxy that is confined answers.
func (p *Proxy) Review() error {
	stream, err := open(p.link, order{})
	if err == nil {
		defer stream.Close()
		_, err = protocol.Read[order](stream)
	}
	if err != nil {
		return fmt.Errorf("the egress proxy does not answer: %w", err)
	}
	return nil
}

// Exchange puts a query to a name server from the proxy's network namespace.
func (p *Proxy) Exchange(server netip.AddrPort, query []byte, tcp bool) ([]byte, error) {
	stream, err := open(p.link, order{Resolver: server, TCP: tcp})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	if err := protocol.WriteDNS(stream, query); err != nil {
		return nil, err
	}
	return protocol.ReadDNS(stream)
}

// Wait returns why the proxy has ended.
func (p *Proxy) Wait() error {
	if err := p.process.Wait(); err != nil {
		return fmt.Errorf("the egress proxy %w", err)
	}
	return errors.New("the egress proxy has ended")
}

// Close ends the proxy, and its connections.
func (p *Proxy) Close() error { return p.link.Close() }
