package checker

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/allowlist"
	"github.com/csbx/csbx/pkg/internal/confine"
	"github.com/csbx/csbx/pkg/internal/network/resolver"
	"github.com/csbx/csbx/pkg/internal/network/slots"
	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/protocol"
)

// maxConnections bounds those that are carried; further ones wait.
const maxConnections = 1024

// systemCalls let it connect, but neither listen nor reach a Unix socket.
var systemCalls = allowlist.List{
	Calls:    "accept4 connect getpeername getsockname getsockopt setsockopt shutdown",
	Families: []uint64{unix.AF_INET, unix.AF_INET6},
}

// RunIfChecker does a checker's work and exits, if [Start] made this process.
func RunIfChecker() {
	if os.Args[0] != programName {
		return
	}
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// run returns nil when the parent has gone.
func run(args []string) error {
	if os.Getpid() != 1 || len(args) != 2 {
		return errors.New(programName + " is started only by csbx-runtime")
	}
	user, userErr := strconv.Atoi(args[0])
	count, countErr := strconv.Atoi(args[1])
	if err := errors.Join(userErr, countErr, unix.SetNonblock(linkFD, true)); err != nil {
		return err
	}
	var listeners []net.Listener
	for i := range count {
		file := os.NewFile(uintptr(linkFD+1+i), "listener")
		listener, err := net.FileListener(file)
		if err := errors.Join(err, file.Close()); err != nil {
			return err
		}
		listeners = append(listeners, listener)
	}
	if err := confineTo(user); err != nil {
		return err
	}
	link, err := protocol.GuestSession(os.NewFile(linkFD, "parent"))
	if err != nil {
		return err
	}
	s := newServer(
		func(question Question) []netip.Addr { return ask(link, question) },
		func() ([]protocol.Connection, error) { return askHeld(link) })
	for _, listener := range listeners {
		go s.accept(listener.(*net.TCPListener))
	}
	for {
		stream, err := link.Accept()
		if err != nil {
			return nil
		}
		go s.obey(stream)
	}
}

// confineTo leaves the process with no mount but an empty root, with a user, and with systemCalls.
func confineTo(user int) error {
	const stage = "/proc" // any folder that is sure to exist
	return steps.InOrder(
		steps.To("make mounts private", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }),
		steps.To("mount an empty root", func() error { return unix.Mount("empty", stage, "tmpfs", unix.MS_RDONLY, "mode=555") }),
		steps.To("enter it", func() error { return unix.Chdir(stage) }),
		steps.To("pivot", func() error { return unix.PivotRoot(".", ".") }),
		steps.To("detach the old root", func() error { return unix.Unmount(".", unix.MNT_DETACH) }),
		steps.To("give up root", func() error { return confine.Become(user) }),
		steps.To("load the seccomp filter", systemCalls.Load))
}

// ask takes any failure for a denial.
func ask(link *yamux.Session, question Question) []netip.Addr {
	stream, err := open(link, parentRequest{&question})
	if err != nil {
		return nil
	}
	defer stream.Close()
	addresses, _ := protocol.Read[[]netip.Addr](stream)
	return addresses
}

func askHeld(link *yamux.Session) ([]protocol.Connection, error) {
	stream, err := open(link, parentRequest{})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return protocol.ReadList[protocol.Connection](stream)
}

// server carries the guest's connections.
type server struct {
	judge func(Question) []netip.Addr
	// patience bounds each wait for a hello or a request's head, and for its answer.
	patience time.Duration
	slots    *slots.Table
}

func newServer(judge func(Question) []netip.Addr, held func() ([]protocol.Connection, error)) *server {
	return &server{judge: judge, patience: time.Minute, slots: slots.New(maxConnections, held)}
}

func (s *server) accept(listener *net.TCPListener) {
	for {
		guest, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			// It is out of descriptors or memory, until a connection ends.
			time.Sleep(100 * time.Millisecond)
			continue
		}
		s.carry(guest, addressOf(guest.LocalAddr()))
	}
}

// carry returns once the connection has a slot.
func (s *server) carry(guest *net.TCPConn, to netip.AddrPort) {
	c := newConnection(s, guest, to)
	release := s.slots.Take(c)
	go func() {
		defer release()
		c.serve()
	}()
}

func (s *server) review() {
	for _, c := range s.slots.Connections() {
		c.(*connection).review()
	}
}

// obey leaves the stream with no answer if it fails.
func (s *server) obey(stream net.Conn) {
	defer stream.Close()
	wanted, err := protocol.Read[order](stream)
	if err != nil {
		return
	}
	if !wanted.Resolver.IsValid() {
		s.review()
		_ = protocol.Write(stream, order{})
		return
	}
	message, err := protocol.ReadDNS(stream)
	if err == nil {
		message, err = resolver.Exchange(wanted.Resolver, message, wanted.TCP)
	}
	if err == nil {
		_ = protocol.WriteDNS(stream, message)
	}
}

func addressOf(address net.Addr) netip.AddrPort { return address.(*net.TCPAddr).AddrPort() }
