package main

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

	"github.com/csbx/csbx/pkg/protocol"
)

// standInKinds are the streams that each stand-in opens.
var standInKinds = []protocol.StreamKind{protocol.StreamProcess, protocol.StreamStdin, protocol.StreamStdout, protocol.StreamStderr}

// commandBacklog holds the commands that arrive before the process exists.
const commandBacklog = 64

// standIn is the guest's end of the streams that a stand-in on the host opens.
// They arrive in any order, before or after the call that starts the process.
type standIn struct {
	streams  map[protocol.StreamKind]net.Conn // Complete once attached is closed.
	attached chan struct{}
	commands chan protocol.Command
	// gone is closed when the stand-in has exited, or been killed.
	gone chan struct{}

	sending sync.Mutex
	// receipts has a channel for each run whose result is on its way, by number.
	receipts sync.Map
}

// standIns is the table of stand-ins. Its zero value is ready for use.
type standIns struct {
	mu   sync.Mutex
	byID map[protocol.ProcessID]*standIn
}

// get must be called with mu held.
func (t *standIns) get(id protocol.ProcessID) *standIn {
	if t.byID == nil {
		t.byID = map[protocol.ProcessID]*standIn{}
	}
	if t.byID[id] == nil {
		t.byID[id] = &standIn{
			streams:  map[protocol.StreamKind]net.Conn{},
			attached: make(chan struct{}),
			commands: make(chan protocol.Command, commandBacklog),
			gone:     make(chan struct{}),
		}
	}
	return t.byID[id]
}

// attach adds a stream. For the process stream it returns when that ends.
func (t *standIns) attach(header protocol.Header, stream net.Conn) {
	t.mu.Lock()
	s := t.get(header.Process)
	s.streams[header.Kind] = stream
	if len(s.streams) == len(standInKinds) {
		close(s.attached)
	}
	t.mu.Unlock()
	if header.Kind != protocol.StreamProcess {
		return
	}
	for {
		command, err := protocol.Read[protocol.Command](stream)
		if err != nil {
			break
		}
		if receipt := command.Receipt; receipt != nil {
			found, _ := s.receipts.LoadAndDelete(receipt.Number)
			if awaited, ok := found.(chan protocol.RunReceipt); ok {
				awaited <- *receipt
			}
			continue
		}
		select {
		case s.commands <- command:
		default: // Signals that come faster than they are taken merge anyway.
		}
	}
	close(s.gone)
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byID, header.Process)
	for _, stream := range s.streams {
		stream.Close()
		go discard(stream)
	}
}

// await returns the stand-in of a process once all of its streams are there.
func (t *standIns) await(ctx context.Context, id protocol.ProcessID) (*standIn, error) {
	t.mu.Lock()
	s, count := t.get(id), len(t.byID)
	t.mu.Unlock()
	if count > protocol.MaxProcesses {
		return nil, protocol.ErrTooManyProcesses
	}
	select {
	case <-s.attached:
		return s, nil
	case <-s.gone:
		return nil, errors.New("the process's stand-in on the host has ended")
	case <-ctx.Done():
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.byID, id)
		return nil, ctx.Err()
	}
}

func (s *standIn) emit(event protocol.Event) { s.notify(protocol.Notice{Event: &event}) }

// record returns when a result is in the container's report, or the container's
// stand-in is gone.
func (s *standIn) record(result protocol.RunResult) protocol.RunReceipt {
	awaited := make(chan protocol.RunReceipt, 1)
	s.receipts.Store(result.Number, awaited)
	s.notify(protocol.Notice{Run: &result})
	select {
	case receipt := <-awaited:
		return receipt
	case <-s.gone:
		return protocol.RunReceipt{}
	}
}

func (s *standIn) notify(notice protocol.Notice) {
	s.sending.Lock()
	defer s.sending.Unlock()
	// This fails only when there is no stand-in left to tell.
	_ = protocol.Write(s.streams[protocol.StreamProcess], notice)
}

func discard(r io.Reader) { _, _ = io.Copy(io.Discard, r) }
