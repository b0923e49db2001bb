package main

import (
	"errors"
	"fmt"
	"net"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
)

// attachAll opens the streams of a stand-in, and returns a function that ends it.
func attachAll(table *standIns, id protocol.ProcessID) (end func()) {
	for _, kind := range []protocol.StreamKind{protocol.StreamStdin, protocol.StreamStdout, protocol.StreamStderr} {
		stream, _ := net.Pipe()
		table.attach(protocol.Header{Kind: kind, Process: id}, stream)
	}
	host, guest := net.Pipe()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		table.attach(protocol.Header{Kind: protocol.StreamProcess, Process: id}, guest)
	}()
	return func() {
		host.Close()
		<-ended
	}
}

func TestASandboxHasOnlySoManyProcesses(t *testing.T) {
	var table standIns
	launch := func(n int) (end func(), err error) {
		id := protocol.ProcessID(fmt.Sprint(n))
		end = attachAll(&table, id)
		t.Cleanup(end)
		_, err = table.await(t.Context(), id)
		return end, err
	}
	var endLast func()
	for n := range protocol.MaxProcesses {
		var err error
		if endLast, err = launch(n); err != nil {
			t.Fatalf("process %d: %v", n, err)
		}
	}
	endRefused, err := launch(protocol.MaxProcesses)
	if !errors.Is(err, protocol.ErrTooManyProcesses) {
		t.Fatalf("one too many gave %v", err)
	}
	endRefused()
	endLast()
	if _, err := launch(protocol.MaxProcesses + 1); err != nil {
		t.Errorf("after one has ended: %v", err)
	}
}
