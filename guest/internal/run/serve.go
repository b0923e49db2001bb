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
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/connlimit"
	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// maxCallers bounds the connections that a container has the agent serve at
	// once, and apart from those the ones whose runs have ended. Further ones wait.
	maxCallers = 256
	// idleGrace is how long a connection with no run may keep another waiting.
	idleGrace = 2 * time.Second
)

const acceptPause = 100 * time.Millisecond

// Door is where /.csbx/run asks for a run. Any process of the container may
// come to it and say anything, so all that one can get is a narrower cgroup
// for itself. The kernel says who that is, and how it ended.
type Door struct {
	listener *net.UnixListener
	scratch  string
}

// OpenDoor adds the socket and the scratch folders to a container's /.csbx,
// which is launcherDir in the guest. scratch is a new folder on its disk.
func OpenDoor(launcherDir, scratch string, confinement *protocol.Confinement, spec *specs.Spec) (*Door, error) {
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
	return &Door{listener: listener, scratch: scratch}, nil
}

// Close ends Serve, and removes the scratch folders.
func (d *Door) Close() error {
	return errors.Join(d.listener.Close(), removeScratch(filepath.Split(d.scratch)))
}

// Serve makes runs in the group until the door is closed.
func (d *Door) Serve(g *Group) {
	callers, draining := connlimit.New(maxCallers, idleGrace), connlimit.New(maxCallers, idleGrace)
	for {
		conn, err := d.listener.AcceptUnix()
		if err != nil {
			if errors.Is(err, net.ErrClosed) {
				return
			}
			// The agent is short of descriptors or memory, until some run ends.
			time.Sleep(acceptPause)
			continue
		}
		v := visit{door: d, group: g, conn: conn, slot: callers.Admit(conn), draining: draining}
		go func() {
			defer v.slot.Release()
			defer conn.Close()
			if err := v.serve(); err != nil {
				v.send(launcher.Refused, 0, err.Error(), "")
			}
		}()
	}
}

// visit is the talk with one /.csbx/run, as [launcher.Reply] describes it.
type visit struct {
	door  *Door
	group *Group
	conn  *net.UnixConn
	slot  *connlimit.Slot
	// draining has the waiters that are passing on an ended run's output.
	draining *connlimit.Limit
}

func (v visit) serve() error {
	words, caller, err := v.receiveRequest()
	if err != nil {
		return err
	}
	v.slot.Busy()
	request, wantsScratch, err := parseRequest(words)
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	if err := control(v.conn, func(fd int) (err error) {
		peer, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	}); err != nil {
		return err
	}
	request.Caller = int(caller.Pid)
	request.Exec = int(peer.Pid) != v.group.container.InitPID && isAgentsChild(int(peer.Pid))
	process, err := openProcess(request.Caller)
	if err != nil {
		return err
	}
	defer process.Close()
	waiter, _ := os.FindProcess(int(peer.Pid)) // On Linux this cannot fail.
	defer func() { _ = waiter.Release() }()

	r, err := v.group.Begin(request)
	if err != nil {
		return err
	}
	var folder, scratch string
	if err = r.Admit(); err == nil && wantsScratch {
		folder, err = makeScratch(v.door.scratch, caller)
		scratch = path.Join(launcher.Scratch, folder)
	}
	if err != nil {
		r.Abandon()
		return err
	}
	r.Start(request.Caller)
	v.send(launcher.Granted, 0, scratch, "")
	drained := make(chan struct{})
	go v.listen(r, drained)

	exit := awaitExit(process, request.Caller)
	r.End(exit)
	// The program may have stopped its waiter, which has the same user.
	_ = waiter.Signal(unix.SIGCONT)
	if request.Limits.Output > 0 {
		v.send(launcher.Ended, 0, "", "")
		// This takes as long as the caller likes.
		defer v.draining.Admit(v.conn).Release()
		v.slot.Release()
		<-drained
	}
	result, receipt := r.Conclude(exit.Status)
	if folder != "" {
		if err := removeScratch(v.door.scratch, folder); err != nil {
			logrus.Warnf("remove the scratch folder of run %d: %v", result.Number, err)
		}
	}
	v.send(launcher.Concluded, result.Exit.Status, receipt.Line, receipt.Report)
	return nil
}

// receiveRequest returns the words of the first message, and who sent it.
func (v visit) receiveRequest() ([]string, *unix.Ucred, error) {
	// With no room for them, descriptors that are sent along are dropped.
	data, extra := make([]byte, launcher.MaxRequest), make([]byte, unix.CmsgSpace(unix.SizeofUcred))
	size, extraSize, _, _, err := v.conn.ReadMsgUnix(data, extra)
	if err != nil {
		return nil, nil, err
	}
	messages, err := unix.ParseSocketControlMessage(extra[:extraSize])
	if err != nil || len(messages) != 1 {
		return nil, nil, errors.New("the request has no sender")
	}
	sender, err := unix.ParseUnixCredentials(&messages[0])
	return strings.Split(strings.TrimSuffix(string(data[:size]), "\x00"), "\x00"), sender, err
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
func (v visit) listen(r *Run, drained chan<- struct{}) {
	defer close(drained)
	defer r.killUnlessEnded()
	for {
		var size uint32
		if binary.Read(v.conn, binary.NativeEndian, &size) != nil || size == 0 {
			return
		}
		v.send(launcher.Allowed, r.allowOutput(int(size)), "", "")
	}
}

func (v visit) send(kind launcher.ReplyKind, value int, text, report string) {
	_, _ = v.conn.Write(launcher.Message(kind, value, text, report)) // The waiter may be gone.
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
func awaitExit(process *os.File, pid int) protocol.Exit {
	const statusPlace = 52
	if raw, err := process.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool {
			for {
				if ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); !errors.Is(err, unix.EINTR) {
					return ready > 0
				}
			}
		})
	}
	if status, zombie := statField(pid, statusPlace); zombie {
		return ExitOf(unix.WaitStatus(status))
	}
	return killed
}

// ExitOf gives a wait status as a shell would, and keeps its signal.
func ExitOf(status unix.WaitStatus) protocol.Exit {
	if status.Signaled() {
		return protocol.Exit{Status: 128 + int(status.Signal()), Signal: int(status.Signal())}
	}
	return protocol.Exit{Status: status.ExitStatus()}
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
