package inspect

import (
	"io"
	"net"
	"os"
	"time"

	"github.com/csbx/csbx/guest/internal/overlay"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// Keeper sends the host what a container has made or changed in a folder.
type Keeper struct {
	stream net.Conn
	folder *overlay.Layers
	// taken is closed when the host has closed the stream.
	taken chan struct{}
}

// ServeKeep makes a keeper, and hands it to enlist for the container's end. It returns
// when the host has closed the stream.
func (find Finder) ServeKeep(stream net.Conn, enlist func(protocol.ContainerID, *Keeper) error) {
	k := &Keeper{stream: stream, taken: make(chan struct{})}
	defer close(k.taken)
	var c Container
	request, err := protocol.Read[protocol.KeepRequest](stream)
	if err == nil {
		c, err = find(request.Container)
	}
	if err == nil {
		k.folder, err = overlay.LayersAt(c.InitPID, request.Folder)
	}
	if err == nil {
		err = enlist(request.Container, k)
	}
	// Without a host there is nobody to tell, and the next line ends at once.
	_ = protocol.Write(stream, protocol.Answer(err))
	_, _ = io.Copy(io.Discard, stream)
	_ = stream.SetWriteDeadline(time.Now())
}

// Send returns when the host has taken the changes. The container must have no
// process left that could change a file.
func (k *Keeper) Send() {
	out := transfer.NewSender(k.stream)
	// The host is told of a failure, or sees that the end is missing.
	_ = out.End(k.folder.Walk(func(name string, file *os.File) error {
		if file == nil {
			return nil
		}
		return out.File(file, name)
	}))
	k.stream.Close()
	<-k.taken
}
