package process

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

// attachAll opens the streams of a stand-in, and returns a function that ends it.
func attachAll(table *StandIns, id protocol.ProcessID) (end func()) {
	for _, kind := range []protocol.StreamKind{protocol.StreamStdin, protocol.StreamStdout, protocol.StreamStderr} {
		stream, _ := net.Pipe()
		table.Attach(protocol.Header{Kind: kind, Process: id}, stream)
	}
	host, guest := net.Pipe()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		table.Attach(protocol.Header{Kind: protocol.StreamProcess, Process: id}, guest)
	}()
	return func() {
		host.Close()
		<-ended
	}
}

func TestASandboxHasOnlySoManyProcesses(t *testing.T) {
	var table StandIns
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

func TestWhatComesLateForAStandInThatIsGoneIsEnded(t *testing.T) {
	for name, end := range map[string]func(*StandIns){
		"it was killed": func(table *StandIns) {
			host, guest := net.Pipe()
			host.Close()
			table.Attach(protocol.Header{Kind: protocol.StreamProcess, Process: "p"}, guest)
		},
		"its caller was killed": func(table *StandIns) {
			ctx, cancel := context.WithCancel(t.Context())
			cancel()
			_, _ = table.await(ctx, "p")
		},
	} {
		t.Run(name, func(t *testing.T) {
			var table StandIns
			end(&table)
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
			defer cancel()
			host, guest := net.Pipe()
			context.AfterFunc(ctx, func() { host.Close() })
			table.Attach(protocol.Header{Kind: protocol.StreamStdin, Process: "p"}, guest)
			if _, err := io.ReadAll(host); err != nil {
				t.Errorf("a late stream was left open: %v", err)
			}
			if _, err := table.await(ctx, "p"); !errors.Is(err, errStandInEnded) || len(table.byID) > 0 {
				t.Errorf("a late call gave %v, and left %v", err, table.byID)
			}
		})
	}
}
