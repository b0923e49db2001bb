// Agent runs a sandbox's containers in the guest, on the host's orders.
//
// It boots knowing nothing of them. All that it does before it prints
// [protocol.ReadyLine] can end up in a snapshot that many sandboxes share.
package main

import (
	"os"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/memlimit"
	"github.com/csbx/csbx/guest/internal/netconf"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/guest/internal/overlay"
	"github.com/csbx/csbx/guest/internal/service"
	"github.com/csbx/csbx/guest/internal/supervisor"
	"github.com/csbx/csbx/guest/internal/transport"
	"github.com/csbx/csbx/pkg/protocol"
)

func init() { oci.Init() }

func main() {
	logrus.SetFormatter(&logrus.TextFormatter{DisableColors: true, DisableTimestamp: true})
	logrus.Fatal(serve())
}

func serve() error {
	host, err := transport.Open(protocol.Transport(os.Getenv(protocol.TransportVariable)))
	if err != nil {
		return err
	}
	containers, err := supervisor.New()
	if err != nil {
		return err
	}
	memory, err := memlimit.New()
	if err != nil {
		return err
	}
	// A VM with a scratch disk has a profile, and every profile needs these.
	if os.Getenv(protocol.ScratchVariable) != "" {
		if err := overlay.Prepare(); err != nil {
			return err
		}
		netconf.Preload()
	}
	return service.Serve(host, containers, memory)
}
