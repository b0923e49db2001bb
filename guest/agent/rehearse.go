package main

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"

	"github.com/csbx/csbx/guest/internal/netconf"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/pkg/protocol"
)

// rehearse does ahead of time what libraries do on first use: they build
// codecs and probe the kernel. A snapshot then holds the result, and no clone
// pays for it. No container is made.
func (s *sandbox) rehearse(calls streamListener) error {
	near, far := net.Pipe()
	calls <- far
	defer near.Close()
	// With no version, Hello changes nothing.
	_, err := protocol.Hello.Call(context.Background(), near, protocol.HelloRequest{})
	// The codec of a type is built together with those of all its parts.
	_, codecErr := json.Marshal(struct {
		Header  protocol.Header
		Create  protocol.CreateRequest
		Clock   protocol.ClockRequest
		Exec    protocol.ExecRequest
		Network protocol.Network
		Notice  protocol.Notice
		Command protocol.Command
	}{})
	if os.Getenv(protocol.ScratchVariable) != "" {
		err = errors.Join(err, s.storage.prepare(overlayAt(1)))
		// A VM with a scratch disk has a profile, and those filter the network.
		netconf.Rehearse()
	}
	return errors.Join(err, codecErr, oci.Rehearse())
}
