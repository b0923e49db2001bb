package run

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/connlimit"
	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// maxCallers bounds the connections that a container has the agent serve at
	// once, and apart from those the ones whose runs have ended. Further ones wait.
	maxCallers = 256
	// idleGrace is how long a connection with no run may keep another waiting.
	idleGrace = 2 * time.Second
)

// Server is where /.csbx/run asks for a run. Any process of the container may
// connect and say anything, so all that one can get is a narrower cgroup
// for itself. The kernel says who that is, and how it ended.
type Server struct {
	listener *net.UnixListener
	scratch  string
	listing  listingGuard
}

// Listen adds the socket and the scratch folders to a container's /.csbx,
// which is launcherDir in the guest. scratch is a new folder on its disk.
func Listen(launcherDir, scratch string, confinement *protocol.Confinement, spec *specs.Spec) (*Server, error) {
	in := func(name string) string { return filepath.Join(launcherDir, path.Base(name)) }
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: in(launcher.Socket)})
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		control(listener, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PASSCRED, 1) }),
		os.Chmod(in(launcher.Socket), 0o666),
		os.Mkdir(in(launcher.Scratch), 0o755), os.Mkdir(scratch, 0o711),
	)
	if err == nil && confinement.NoWaiter {
		err = os.WriteFile(in(launcher.NoWaiter), nil, 0o444)
	}
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	spec.Mounts = append(spec.Mounts, specs.Mount{
		Destination: launcher.Scratch, Type: "bind", Source: scratch, Options: []string{"bind", "rw", "nosuid", "nodev", "exec"},
	})
	return &Server{listener: listener, scratch: scratch}, nil
}

// Close ends Serve, and removes the scratch folders.
func (s *Server) Close() error {
	defer s.listing.close()
	return errors.Join(s.listener.Close(), removeScratch(filepath.Split(s.scratch)))
}

// Serve makes runs in the group until the server is closed.
func (s *Server) Serve(g *Group) {
	draining := connlimit.New(maxCallers, idleGrace)
	connlimit.Serve(connlimit.New(maxCallers, idleGrace), s.listener.AcceptUnix, func(conn *net.UnixConn, slot *connlimit.Slot) {
		defer conn.Close()
		c := client{server: s, group: g, conn: conn, slot: slot, draining: draining}
		if err := c.serve(); err != nil {
			_ = c.send(launcher.Refused, 0, err.Error(), "")
		}
	})
}

// client is the exchange with one /.csbx/run, as [launcher.Reply] describes it.
type client struct {
	server *Server
	group  *Group
	conn   *net.UnixConn
	slot   *connlimit.Slot
	// draining has the waiters that are passing on an ended run's output.
	draining *connlimit.Limit
}

func (c client) serve() error {
	message, caller, err := launcher.Receive(c.conn)
	if err != nil {
		return err
	}
	c.slot.Busy()
	request, wantsScratch, err := parseRequest(strings.Split(strings.TrimSuffix(string(message), "\x00"), "\x00"))
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	if err := control(c.conn, func(fd int) (err error) {
		peer, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	}); err != nil {
		return err
	}
	request.Caller = int(caller.Pid)
	request.Exec = int(peer.Pid) != c.group.container.InitPID && isAgentsChild(int(peer.Pid))
	pidfd, err := openProcess(request.Caller)
	if err != nil {
		return err
	}
	defer pidfd.Close()
	waiter, _ := os.FindProcess(int(peer.Pid)) // On Linux this cannot fail.
	defer func() { _ = waiter.Release() }()

	if err := c.server.listing.start(c.server.scratch, c.group); err != nil {
		return err
	}
	var scratch string
	if wantsScratch {
		name, err := makeScratch(c.server.scratch, caller)
		if err != nil {
			return err
		}
		scratch, request.tidy = path.Join(launcher.Scratch, name), sync.OnceFunc(func() {
			if err := removeScratch(c.server.scratch, name); err != nil {
				logrus.Warnf("remove a run's scratch directory: %v", err)
			}
		})
		defer request.tidy()
	}
	r, err := c.group.Begin(request)
	if err != nil {
		return err
	}
	// A waiter whose child is killed before the answer takes it for no run, and writes no report.
	r.start(request.Caller, func() {
		_ = c.send(launcher.Granted, 0, scratch, "")
		_ = c.send(launcher.Granted, 0, "", "")
	})
	drained := make(chan struct{})
	go c.listen(r, drained)

	exit := awaitExit(pidfd, request.Caller)
	r.End(exit)
	// The program may have had their terminal stop its waiter.
	_ = waiter.Signal(unix.SIGCONT)
	if request.Limits.Output > 0 {
		_ = c.send(launcher.Ended, 0, "", "")
		// This takes as long as the caller likes.
		defer c.draining.Admit(c.conn).Release()
		c.slot.Release()
		<-drained
	}
	result, receipt := r.Conclude(exit.Status)
	_ = c.send(launcher.Concluded, result.Exit.Status, receipt.Line, receipt.Report)
	return nil
}

// parseRequest reads a name and a value for each option, and then a program's name.
func parseRequest(words []string) (request Request, wantsScratch bool, err error) {
	request = Request{Command: words[len(words)-1], Contained: true}
	for ; len(words) > 2 && err == nil; words = words[2:] {
		if words[0] == launcher.ScratchOption {
			wantsScratch = true
		} else {
			err = request.Limits.Set(protocol.Limit(words[0]), words[1])
		}
	}
	return request, wantsScratch, err
}

// listen hears the waiter out. A run ends with its waiter, as an exec does with
// its stand-in.
func (c client) listen(r *Run, drained chan<- struct{}) {
	defer close(drained)
	defer r.unlessEnded(r.kill)
	for {
		var size uint32
		if binary.Read(c.conn, binary.NativeEndian, &size) != nil || size == 0 {
			return
		}
		if c.send(launcher.Allowed, r.allowOutput(int(size)), "", "") != nil {
			return
		}
	}
}

// send fails if the waiter is gone, or has let replies pile up. It does not wait for
// room, or a client that asks and never reads would keep its slot with no process.
func (c client) send(kind launcher.ReplyKind, value int, text, report string) error {
	return control(c.conn, func(fd int) error {
		return unix.Send(fd, launcher.Message(kind, value, text, report), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	})
}

// openProcess returns a file that becomes readable when the process has ended.
func openProcess(pid int) (*os.File, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("find the process: %w", err)
	}
	return os.NewFile(uintptr(fd), "pidfd"), nil
}

// awaitExit returns how a process ended that is not the agent's child. Its waiter
// leaves it a zombie, and if the waiter is gone, the run counts as killed.
func awaitExit(pidfd *os.File, pid int) protocol.Exit {
	if raw, err := pidfd.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool {
			for {
				if ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); !errors.Is(err, unix.EINTR) {
					return ready > 0
				}
			}
		})
	}
	if stat := proc.StatOf(pid); stat.State == "Z" {
		return proc.ExitOf(stat.WaitStatus)
	}
	return killed
}

// control calls action with a socket's descriptor.
func control(socket syscall.Conn, action func(fd int) error) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = action(int(fd)) })
	return errors.Join(controlErr, err)
}
