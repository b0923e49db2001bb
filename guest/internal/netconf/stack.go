// Package netconf gives a sandbox's network namespace in the guest what the
// engine put in the container's namespace on the host.
//
// The VM has one NIC, which stays in the agent's namespace with no address.
// Each of the container's interfaces is a macvlan of it.
package netconf

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"github.com/cilium/ebpf/ringbuf"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

// Stack is the network of a sandbox.
type Stack struct {
	openStream func(protocol.StreamKind) (net.Conn, error)
	// queries holds a token for each name query that is with the host.
	queries chan struct{}

	// cgroup holds the processes whose attempts to connect are told to the host.
	cgroup   cgroup.Dir
	watching sync.Once
	// attempts is nil unless they are watched.
	attempts        atomic.Pointer[ringbuf.Reader]
	attemptsFlushed chan struct{}

	// mu guards the rest.
	mu        sync.Mutex
	namespace *os.File
	// applied is what earlier calls have set up. Changes are worked out from
	// it, not from the kernel, so that the workload's own changes stay.
	applied protocol.Network
	stubs   map[netip.Addr]bool
	// steering is nil until there is a stub.
	steering *steering
	// forwards ends each forwarded connection, by its ID.
	forwards map[uint64]context.CancelFunc
}

// New returns a stack that reaches the host through openStream.
func New(openStream func(protocol.StreamKind) (net.Conn, error)) *Stack {
	return &Stack{
		openStream:      openStream,
		queries:         make(chan struct{}, protocol.MaxNameQueries),
		cgroup:          cgroup.Root,
		attemptsFlushed: make(chan struct{}),
		stubs:           map[netip.Addr]bool{},
		forwards:        map[uint64]context.CancelFunc{},
	}
}

// Apply brings the sandbox's namespace, whose lo is up, in line with wanted.
// It keeps a descriptor of its own for the namespace, which is the same in
// every call.
func (s *Stack) Apply(namespace *os.File, wanted protocol.Network) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.namespace == nil {
		fd, err := unix.FcntlInt(namespace.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("keep the network namespace: %w", err)
		}
		s.namespace = os.NewFile(uintptr(fd), "network namespace")
	}
	if wanted.Filtered {
		s.watching.Do(func() {
			if err := s.watchAttempts(); err != nil {
				logrus.Warnf("denied addresses will be reported without their process: %v", err)
			}
		})
	}
	if err := s.makeInterfaces(wanted); err != nil {
		return err
	}
	return proc.InNamespace("net", s.namespace, func() error {
		if err := configure(s.applied, wanted); err != nil {
			return err
		}
		s.applied = wanted
		for _, resolver := range wanted.Resolvers {
			if !s.stubs[resolver] {
				if err := s.startStub(resolver, isOwn(resolver, wanted)); err != nil {
					return fmt.Errorf("stand in for resolver %s: %w", resolver, err)
				}
				s.stubs[resolver] = true
			}
		}
		return nil
	})
}

func (s *Stack) enter(work func() error) error {
	s.mu.Lock()
	namespace := s.namespace
	s.mu.Unlock()
	if namespace == nil {
		return errors.New("the network is not configured")
	}
	return proc.InNamespace("net", namespace, work)
}

var localhosts = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
