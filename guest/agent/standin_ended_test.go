package main

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestWhatComesLateForAStandInThatIsGoneIsEnded(t *testing.T) {
	for name, end := range map[string]func(*standIns){
		"it was killed": func(table *standIns) {
			host, guest := net.Pipe()
			host.Close()
			table.attach(protocol.Header{Kind: protocol.StreamProcess, Process: "p"}, guest)
		},
		"its caller was killed": func(table *standIns) {
			ctx, cancel := context.WithCancel(t.Context())
			cancel()
			_, _ = table.await(ctx, "p")
		},
	} {
		t.Run(name, func(t *testing.T) {
			var table standIns
			end(&table)
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
			defer cancel()
			host, guest := net.Pipe()
			context.AfterFunc(ctx, func() { host.Close() })
			table.attach(protocol.Header{Kind: protocol.StreamStdin, Process: "p"}, guest)
			if _, err := io.ReadAll(host); err != nil {
				t.Errorf("a late stream was left open: %v", err)
			}
			if _, err := table.await(ctx, "p"); !errors.Is(err, errStandInEnded) || len(table.byID) > 0 {
				t.Errorf("a late call gave %v, and left %v", err, table.byID)
			}
		})
	}
}
