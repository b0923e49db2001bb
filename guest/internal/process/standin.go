package process

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/csbx/csbx/pkg/protocol"
)

// StreamKinds are the streams that each stand-in opens.
var StreamKinds = []protocol.StreamKind{protocol.StreamProcess, protocol.StreamStdin, protocol.StreamStdout, protocol.StreamStderr}

// commandBacklog holds the commands that arrive before the process exists.
const commandBacklog = 64

// StandIn is the guest's end of the streams that a stand-in on the host opens.
// They arrive in any order, before or after the call that starts the process.
type StandIn struct {
	streams  map[protocol.StreamKind]*protocol.LastingStream // Complete once attached is closed.
	attached chan struct{}
	commands chan protocol.Command
	// gone is closed when the stand-in has exited, or been killed.
	gone chan struct{}

	// sending is held for each notice, and while the stand-in is suspended.
	sending sync.Mutex
	// beforeClone counts the output that went to the container that was saved.
	beforeClone map[protocol.StreamKind]int64
	// recording is shared by the results that wait for their receipts.
	recording sync.RWMutex
	// receipts has a channel for each run whose result is on its way, by number.
	receipts sync.Map
}

// StandIns is the table of stand-ins. Its zero value is ready for use.
type StandIns struct {
	mu   sync.Mutex
	byID map[protocol.ProcessID]*StandIn
	// ended has the latest that are gone, oldest first. A stream or a call for one
	// may still be on its way, and must not be left to wait for the rest.
	ended []protocol.ProcessID
}

var errStandInEnded = errors.New("the host process for this container or exec has ended")

// get returns nil for a stand-in that has ended. It must be called with mu held.
func (t *StandIns) get(id protocol.ProcessID) *StandIn {
	if slices.Contains(t.ended, id) {
		return nil
	}
	if t.byID == nil {
		t.byID = map[protocol.ProcessID]*StandIn{}
	}
	if t.byID[id] == nil {
		t.byID[id] = &StandIn{
			streams:  map[protocol.StreamKind]*protocol.LastingStream{},
			attached: make(chan struct{}),
			commands: make(chan protocol.Command, commandBacklog),
			gone:     make(chan struct{}),
		}
	}
	return t.byID[id]
}

// Attach adds a stream. For the process stream it returns when that ends.
func (t *StandIns) Attach(header protocol.Header, conn net.Conn) {
	stream := protocol.NewLastingStream(conn)
	t.mu.Lock()
	s := t.get(header.Process)
	if s == nil {
		t.mu.Unlock()
		dismiss(stream)
		return
	}
	s.streams[header.Kind] = stream
	if len(s.streams) == len(StreamKinds) {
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
	t.mu.Lock()
	defer t.mu.Unlock()
	t.end(header.Process)
}

// end closes a stand-in's streams, and those still to come. It must be called with mu held.
func (t *StandIns) end(id protocol.ProcessID) {
	s := t.byID[id]
	if s == nil {
		return
	}
	delete(t.byID, id)
	t.ended = append(t.ended[max(0, len(t.ended)-protocol.MaxStreams):], id)
	close(s.gone)
	for _, stream := range s.streams {
		dismiss(stream)
	}
}

// dismiss ends both halves of a stream. The host counts it as open until then.
func dismiss(stream io.ReadCloser) {
	stream.Close()
	go func() { _, _ = io.Copy(io.Discard, stream) }()
}

// await returns the stand-in of a process once all of its streams are there.
func (t *StandIns) await(ctx context.Context, id protocol.ProcessID) (*StandIn, error) {
	s, err := t.admit(id)
	if err != nil {
		return nil, err
	}
	select {
	case <-s.attached:
		return s, nil
	case <-s.gone:
		return nil, errStandInEnded
	case <-ctx.Done():
		t.mu.Lock()
		defer t.mu.Unlock()
		t.end(id)
		return nil, ctx.Err()
	}
}

func (t *StandIns) admit(id protocol.ProcessID) (*StandIn, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.get(id)
	switch {
	case s == nil:
		return nil, errStandInEnded
	case len(t.byID) <= protocol.MaxProcesses:
		return s, nil
	case len(s.streams) == 0:
		delete(t.byID, id) // No stream's end would remove it.
	}
	return nil, protocol.ErrTooManyProcesses
}

// Emit sends an event.
func (s *StandIn) Emit(event protocol.Event) { s.notify(protocol.Notice{Event: &event}) }

// Record returns when a result is in the container's report, or the container's
// stand-in is gone.
func (s *StandIn) Record(result protocol.RunResult) protocol.RunReceipt {
	s.recording.RLock()
	defer s.recording.RUnlock()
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

func (s *StandIn) notify(notice protocol.Notice) {
	s.sending.Lock()
	defer s.sending.Unlock()
	// This fails only when there is no stand-in left to tell.
	_ = protocol.Write(s.streams[protocol.StreamProcess], notice)
}

// notifyExit takes the counts of all output that the process has ever sent.
func (s *StandIn) notifyExit(exit protocol.Exit, result *protocol.RunResult, sent map[protocol.StreamKind]int64) {
	s.sending.Lock()
	for kind := range sent {
		sent[kind] -= s.beforeClone[kind]
	}
	s.sending.Unlock()
	s.notify(protocol.Notice{Exit: &exit, Run: result, Sent: sent})
}

// Suspend stops the streams between two notices, and with no receipt outstanding,
// since the next stand-in may be a clone's.
func (s *StandIn) Suspend() (resume func(streams map[protocol.StreamKind]net.Conn, clone bool)) {
	s.recording.Lock()
	s.sending.Lock()
	written := map[protocol.StreamKind]int64{}
	for kind, stream := range s.streams {
		written[kind] = stream.Suspend()
	}
	return func(streams map[protocol.StreamKind]net.Conn, clone bool) {
		if clone {
			s.beforeClone = written
		}
		for kind, stream := range streams {
			s.streams[kind].Resume(stream)
		}
		s.sending.Unlock()
		s.recording.Unlock()
	}
}
