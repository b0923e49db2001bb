package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

var viewKinds = []protocol.StreamKind{protocol.StreamProcesses, protocol.StreamDiff, protocol.StreamCopyOut, protocol.StreamCopyIn}

// serveView starts no process in the container, which may be frozen, and may
// have no programs. The host sees any failure to answer as a missing end.
func (s *sandbox) serveView(kind protocol.StreamKind, stream net.Conn) {
	defer discard(stream)
	defer stream.Close()
	request, err := protocol.Read[protocol.ViewRequest](stream)
	if err != nil {
		return
	}
	out := &whileWanted{Writer: stream}
	if kind != protocol.StreamCopyIn {
		go func() { discard(stream); out.unwanted.Store(true) }()
	}
	switch kind {
	case protocol.StreamProcesses:
		sendList(out, func(add func(protocol.GuestProcess) error) error { return s.listProcesses(request.Container, add) })
	case protocol.StreamDiff:
		sendList(out, func(add func(protocol.Difference) error) error { return s.diff(request.Container, add) })
	case protocol.StreamCopyIn:
		sendList(out, func(add func(string) error) error { return s.copyIn(request, stream, add) })
	case protocol.StreamCopyOut:
		s.copyOut(request, out)
	}
}

// whileWanted fails once the host has gone. The monitor would take and drop all.
type whileWanted struct {
	io.Writer
	unwanted atomic.Bool
}

func (w *whileWanted) Write(data []byte) (int, error) {
	if w.unwanted.Load() {
		return 0, io.ErrClosedPipe
	}
	return w.Writer.Write(data)
}

func sendList[Item any](stream io.Writer, produce func(add func(Item) error) error) {
	out := bufio.NewWriter(stream)
	if protocol.WriteList(out, produce) == nil {
		_ = out.Flush()
	}
}

// findSynced returns a container once it shows all that the host has changed.
func (s *sandbox) findSynced(id protocol.ContainerID) (*container, error) {
	c, err := s.find(id)
	if err != nil {
		return nil, err
	}
	return c, s.share.Sync(context.Background())
}

// openRoot returns the container's root, with all of its mounts.
func (s *sandbox) openRoot(id protocol.ContainerID) (*container, *os.File, error) {
	c, err := s.findSynced(id)
	if err != nil {
		return nil, nil, err
	}
	root, err := os.OpenFile(fmt.Sprintf("/proc/%d/root", c.init.PID), unix.O_PATH|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.ENOENT) {
		err = protocol.ErrNotRunning
	}
	return c, root, err
}

func (s *sandbox) copyOut(request protocol.ViewRequest, out io.Writer) {
	_, root, err := s.openRoot(request.Container)
	if err != nil {
		_ = transfer.NewSender(out).End(err)
		return
	}
	defer root.Close()
	_ = transfer.Inside(root).Send(out, string(request.Path), request.Follow)
}

func (s *sandbox) copyIn(request protocol.ViewRequest, in io.Reader, leaveOut func(string) error) error {
	c, root, err := s.openRoot(request.Container)
	if err != nil {
		return err
	}
	defer root.Close()
	rules := transfer.Rules{Fidelity: transfer.Trusting}
	if rules.UID, rules.GID, err = c.oci.RootOwner(); err != nil {
		return err
	}
	leftOut, err := transfer.Inside(root).Receive(in, string(request.Path), string(request.Name), rules)
	return errors.Join(err, leaveOut(leftOut))
}
