package fileserver

import (
	"errors"
	"net"
	"sync"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/internal/fileserver/router"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
)

var program = helper.Register(helper.FileServer, run)

// hostLimits is a variable so that tests can reach the limits.
var hostLimits = passthrough.HostLimits

// run returns nil when the guest or the parent has gone.
func run(self *helper.Self, user int) error {
	limits, err := hostLimits()
	if err != nil {
		return err
	}
	limits.WatchUser = user
	listeners, err := self.Listeners()
	if err != nil {
		return err
	}
	if err := self.Confine(helper.Identity{}); err != nil {
		return err
	}
	server := passthrough.New(".", limits, func(note string) {
		_ = protocol.Write(self.Link, note) // A parent that is gone shows below.
	})

	result := make(chan error, 3)
	go func() { result <- serveControl(listeners[0].(*net.UnixListener), server) }()
	go func() {
		var serving sync.Mutex
		for {
			_, streams, _ := helper.Receive[protocol.Empty](self.Link, protocol.MaxMessageSize)
			if len(streams) == 0 {
				result <- nil
				return
			}
			go func() {
				serving.Lock()
				defer serving.Unlock()
				if err := server.Serve(streams[0]); !errors.Is(err, router.ErrDetached) {
					result <- err
				}
			}()
		}
	}()
	return <-result
}
