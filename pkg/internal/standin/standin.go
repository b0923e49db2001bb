// Package standin is the host's process for a guest process. An engine reaps
// it, signals it and gives it stdio as if it were the workload itself.
package standin

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
)

// StatusLost is the exit status for a process whose sandbox failed.
const StatusLost = helper.StatusFailed

const (
	signalBacklog = 128
	chunkSize     = 64 << 10
)

// Kinds lists the streams of a stand-in.
var Kinds = []protocol.StreamKind{protocol.StreamProcess, protocol.StreamStdin, protocol.StreamStdout, protocol.StreamStderr}

// Config describes a stand-in.
type Config struct {
	Process protocol.ProcessID `json:"process"`
	// Terminal says that the guest process has one. Stdio is then a terminal
	// in raw mode, whose size it follows.
	Terminal bool `json:"terminal,omitempty"`
	// BareNewlines says that a line on that terminal ends in LF alone.
	BareNewlines bool `json:"bareNewlines,omitempty"`
	// Verdict asks for the reason of a stop as a line on stderr.
	Verdict bool `json:"verdict,omitempty"`
	// Warnings are lines for stderr, before any of the process's.
	Warnings []string `json:"warnings,omitempty"`
	// Profile is the name of the container's, on which remedies depend.
	Profile string `json:"profile,omitempty"`
	// EndsWithCaller has the guest process killed when the stand-in's creator ends.
	EndsWithCaller bool `json:"endsWithCaller,omitempty"`
}

// Stdio is the files that stand for those of the guest process.
type Stdio struct{ In, Out, Err *os.File }

// StandIn relays between the host and one guest process.
type StandIn struct {
	config   Config
	stdio    Stdio
	recorder *report.Recorder
	files    Files
	signals  chan os.Signal
	// result is that of the process, once it has ended, if it is a run.
	result *protocol.RunResult
	// ownerStopped is said even where no verdict is asked for.
	ownerStopped *protocol.Event

	toldOfLoss, toldOfCeiling sync.Once

	// streams are complete once connected is closed.
	streams   map[protocol.StreamKind]*protocol.LastingStream
	connected chan struct{}

	// sending is held for each command, and while the stand-in is suspended.
	sending sync.Mutex
	control io.ReadWriter
}

// New makes a stand-in of the calling process, which from now on takes all
// signals for the guest's. Only a container's first process has a recorder.
func New(config Config, stdio Stdio, recorder *report.Recorder) *StandIn {
	s := &StandIn{
		config: config, stdio: stdio, recorder: recorder, signals: make(chan os.Signal, signalBacklog),
		streams: map[protocol.StreamKind]*protocol.LastingStream{}, connected: make(chan struct{}),
	}
	signal.Notify(s.signals)
	return s
}

// Run relays until the guest process has exited and its output is written.
// dial returns a fresh stream to the guest.
func (s *StandIn) Run(dial func() (net.Conn, error)) (protocol.Exit, error) {
	for _, warning := range s.config.Warnings {
		s.say("csbx: " + warning)
	}
	streams := s.streams
	for _, kind := range Kinds {
		stream, err := s.open(dial, kind)
		if err != nil {
			return protocol.Exit{}, err
		}
		streams[kind] = protocol.NewLastingStream(stream)
		if kind == protocol.StreamProcess {
			// The size goes first, to be there when the process starts.
			s.control = streams[kind]
			s.sendSize()
		}
	}
	close(s.connected)
	go s.forwardSignals()
	go s.copyInput(streams[protocol.StreamStdin])
	var output sync.WaitGroup
	var stdout, stderr copied
	output.Go(func() {
		stdout = s.copyOutput(s.stdio.Out, streams[protocol.StreamStdout], protocol.StreamStdout)
		if !s.config.Terminal {
			s.stdio.Out.Close()
		}
	})
	// Stderr stays open, for the verdict.
	output.Go(func() { stderr = s.copyOutput(s.stdio.Err, streams[protocol.StreamStderr], protocol.StreamStderr) })
	last, err := s.awaitExit()
	if err != nil {
		return protocol.Exit{}, err
	}
	output.Wait()
	s.result = last.Run
	return *last.Exit, cmp.Or(stdout.check(last), stderr.check(last))
}

func (s *StandIn) open(dial func() (net.Conn, error), kind protocol.StreamKind) (net.Conn, error) {
	stream, err := dial()
	if err == nil {
		err = protocol.Write(stream, protocol.Header{Kind: kind, Process: s.config.Process})
	}
	if err != nil {
		return nil, fmt.Errorf("reach the guest: %w", err)
	}
	return stream, nil
}

func (s *StandIn) awaitExit() (protocol.Notice, error) {
	for {
		notice, err := protocol.Read[protocol.Notice](s.control)
		switch {
		case errors.Is(err, io.EOF):
			return notice, errors.New("the guest ended without an exit status")
		case err != nil:
			return notice, fmt.Errorf("read from the guest: %w", err)
		case notice.Event != nil:
			s.record(*notice.Event)
		case notice.Exit != nil && (notice.Exit.Status < 0 || notice.Exit.Status > 255):
			// The host would keep its low byte, and make a success of 256.
			return notice, fmt.Errorf("the guest sent the impossible exit status %d", notice.Exit.Status)
		case notice.Exit != nil:
			return notice, nil
		case notice.Run != nil && s.recorder != nil:
			s.send(protocol.Command{Receipt: new(s.recorder.Run(*notice.Run))})
		}
	}
}

// Conclude records how the process ended, or why its sandbox was lost, and
// returns the status to exit with.
func (s *StandIn) Conclude(exit protocol.Exit, lost error) int {
	if lost != nil {
		if s.recorder != nil {
			s.recorder.Fail(lost.Error())
		}
		s.say("csbx: the sandbox was lost: " + lost.Error())
		return s.concludeRun(report.LostRun(lost.Error()), StatusLost)
	}
	switch {
	case s.result != nil:
		// The file cannot then disagree with the status.
		s.result.Exit.Status = exit.Status
		exit.Status = s.concludeRun(report.NewRun(*s.result, s.config.Profile), exit.Status)
	case s.files.Report != nil:
		return s.Conclude(exit, errors.New("the guest sent no result"))
	}
	if s.recorder != nil {
		s.recorder.Exit(exit)
		if verdict := s.recorder.Verdict(); s.config.Verdict && verdict != "" {
			s.say(verdict)
		} else if s.ownerStopped != nil {
			s.say(report.Explain(*s.ownerStopped))
		}
	}
	return exit.Status
}

func (s *StandIn) send(command protocol.Command) {
	s.sending.Lock()
	defer s.sending.Unlock()
	// A guest that is gone shows in awaitExit.
	_ = protocol.Write(s.control, command)
}

func (s *StandIn) forwardSignals() {
	for received := range s.signals {
		switch number, _ := received.(unix.Signal); {
		case number == unix.SIGCHLD, number == unix.SIGPIPE, number == unix.SIGURG:
			// These are about this process itself.
		case number == unix.SIGWINCH && s.config.Terminal:
			s.sendSize()
		default:
			s.send(protocol.Command{Signal: int(number)})
		}
	}
}
