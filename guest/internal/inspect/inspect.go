// Package inspect shows the host what is in a container: its processes, its files, and
// what it has changed.
package inspect

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/guest/internal/overlay"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// Container is what there is to look into.
type Container struct {
	*oci.Container
	InitPID int
	// Overlaid says that its root is an overlay.
	Overlaid bool
	// Sync returns once it shows all that the host has changed.
	Sync func(context.Context) error
}

// Finder returns a running container.
type Finder func(protocol.ContainerID) (Container, error)

// Serve starts no process in the container, which may be frozen, and may
// have no programs. The host sees any failure to answer as a missing end.
func (find Finder) Serve(kind protocol.StreamKind, stream net.Conn) {
	request, err := protocol.Read[protocol.ViewRequest](stream)
	if err != nil {
		return
	}
	out := &whileWanted{Writer: stream}
	if kind != protocol.StreamCopyIn {
		go func() { _, _ = io.Copy(io.Discard, stream); out.unwanted.Store(true) }()
	}
	switch kind {
	case protocol.StreamProcesses:
		sendList(out, func(add func(protocol.GuestProcess) error) error { return find.listProcesses(request.Container, add) })
	case protocol.StreamDiff:
		sendList(out, func(add func(protocol.Difference) error) error { return find.diff(request.Container, add) })
	case protocol.StreamCopyIn:
		sendList(out, func(add func(string) error) error { return find.copyIn(request, stream, add) })
	case protocol.StreamCopyOut:
		find.copyOut(request, out)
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

// synced returns a container once it shows all that the host has changed.
func (find Finder) synced(id protocol.ContainerID) (Container, error) {
	c, err := find(id)
	if err != nil {
		return c, err
	}
	return c, c.Sync(context.Background())
}

func (find Finder) diff(id protocol.ContainerID, add func(protocol.Difference) error) error {
	c, err := find.synced(id)
	if err != nil {
		return err
	}
	if !c.Overlaid {
		return errors.New("this container writes straight to its root on the host, and csbx has no overlay to compare that with; " +
			"use the engine's own diff, such as `docker diff`")
	}
	return overlay.Diff(c.InitPID, add)
}

// openRoot returns the container's root, with all of its mounts.
func (find Finder) openRoot(id protocol.ContainerID) (Container, *os.File, error) {
	c, err := find.synced(id)
	if err != nil {
		return c, nil, err
	}
	root, err := os.OpenFile(proc.Path(c.InitPID, "root"), unix.O_PATH|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.ENOENT) {
		err = protocol.ErrNotRunning
	}
	return c, root, err
}

func (find Finder) copyOut(request protocol.ViewRequest, out io.Writer) {
	_, root, err := find.openRoot(request.Container)
	if err != nil {
		_ = transfer.NewSender(out).End(err)
		return
	}
	defer root.Close()
	_ = transfer.Inside(root).Send(out, string(request.Path), request.Follow)
}

func (find Finder) copyIn(request protocol.ViewRequest, in io.Reader, leaveOut func(string) error) error {
	c, root, err := find.openRoot(request.Container)
	if err != nil {
		return err
	}
	defer root.Close()
	rules := transfer.Rules{Fidelity: transfer.Trusting}
	if rules.UID, rules.GID, err = c.RootOwner(); err != nil {
		return err
	}
	leftOut, err := transfer.Inside(root).Receive(in, string(request.Path), string(request.Name), rules)
	return errors.Join(err, leaveOut(leftOut))
}
