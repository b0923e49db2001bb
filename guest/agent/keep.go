package main

import (
	"fmt"
	"net"
	"os"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// keeper sends the host what a container has made or changed in a folder.
type keeper struct {
	stream net.Conn
	folder *layers
	// taken is closed when the host has closed the stream.
	taken chan struct{}
}

// serveKeep returns when the host has closed the stream.
func (s *sandbox) serveKeep(stream net.Conn) {
	defer stream.Close()
	k := &keeper{stream: stream, taken: make(chan struct{})}
	defer close(k.taken)
	// Without a host there is nobody to tell, and the next line ends at once.
	_ = protocol.Write(stream, protocol.Answer(s.enlist(k)))
	discard(stream)
	_ = stream.SetWriteDeadline(time.Now())
}

func (s *sandbox) enlist(k *keeper) error {
	request, err := protocol.Read[protocol.KeepRequest](k.stream)
	if err != nil {
		return err
	}
	c, err := s.find(request.Container)
	if err != nil {
		return err
	}
	mounts, err := mountsOf(c.init.PID)
	if err != nil {
		return err
	}
	if k.folder = layersAt(mounts, request.Folder); k.folder == nil {
		return fmt.Errorf("%s is a volume, whose changes are on the host already", request.Folder)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopping {
		return protocol.ErrNotRunning
	}
	c.keeper = k
	return nil
}

// sendChanges returns when the host has taken them, if it asked for any. The
// container is stopping, and has no process left that could change a file.
func (c *container) sendChanges() {
	k := c.keeper
	if k == nil {
		return
	}
	out := transfer.NewSender(k.stream)
	// The host is told of a failure, or sees that the end is missing.
	_ = out.End(k.folder.walk(func(name string, file *os.File) error {
		if file == nil {
			return nil
		}
		return out.File(file, name)
	}))
	k.stream.Close()
	<-k.taken
}
