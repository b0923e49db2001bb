package vmm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// tailSize is how much of the console is kept to explain a failure.
	tailSize = 16 << 10
	// MaxLogSize bounds what a guest can write to Config.Log.
	MaxLogSize  = 4 << 20
	quotedLines = 4
	quotedWidth = 200
	// dyingTime is how long after its sockets have closed a VMM may still seem alive.
	dyingTime = time.Second
	// absentPort is in what Firecracker logs when a guest probes for hardware.
	absentPort = "MissingAddressRange"
)

// Process is a VMM's process, and what it prints: its own messages and the
// guest's console.
type Process struct {
	name    string
	process *os.Process
	ready   chan struct{}
	done    chan struct{}
	state   string // Set before done is closed.

	mu      sync.Mutex // Guards the fields below.
	tail    []byte
	isReady bool
	log     io.Writer
	logged  int
}

// StartProcess starts a VMM. Its output goes to log, if that is not nil.
func StartProcess(name string, cmd *exec.Cmd, log io.Writer) (*Process, error) {
	p := &Process{name: name, ready: make(chan struct{}), done: make(chan struct{}), log: log}
	cmd.Stdout, cmd.Stderr = p, p
	cmd.Env = []string{}
	if err := hostproc.WithHugePages(true, cmd.Start); err != nil {
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	p.process = cmd.Process
	go func() {
		defer close(p.done)
		_ = cmd.Wait() // The state says it all.
		p.state = cmd.ProcessState.String()
	}()
	return p, nil
}

// Write takes the VMM's output.
func (p *Process) Write(output []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.log != nil && p.logged < MaxLogSize {
		// A full disk costs the log, not the sandbox.
		n, _ := p.log.Write(output)
		p.logged += n
	}
	p.tail = append(p.tail, output...)
	if !p.isReady && bytes.Contains(p.tail, []byte(protocol.ReadyLine)) {
		p.isReady = true
		close(p.ready)
	}
	if excess := len(p.tail) - tailSize; excess > 0 {
		p.tail = p.tail[:copy(p.tail, p.tail[excess:])]
	}
	return len(output), nil
}

// AwaitReady returns when a booting guest waits for the host.
func (p *Process) AwaitReady(ctx context.Context) error {
	select {
	case <-p.ready:
		return nil
	case <-p.done:
		return p.Err()
	case <-ctx.Done():
		return p.quote(ctx.Err())
	}
}

// Done is closed when the VMM has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Err says how the VMM ended. No way of ending is a success: Firecracker
// exits with 0 when its guest panics.
func (p *Process) Err() error {
	<-p.done
	return p.quote(fmt.Errorf("%s ended (%s)", p.name, p.state))
}

// Kill ends the VMM, and waits until its devices are free.
func (p *Process) Kill() {
	_ = p.process.Kill() // It may have ended already.
	<-p.done
}

// Abandon ends a VMM that could not be set up, and adds its last words to err.
// If it has died, err is only the symptom, so that comes first.
func (p *Process) Abandon(err error) error {
	// A death shows as a broken connection, not as a wait that ran out.
	if !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, context.Canceled) {
		select {
		case <-p.done:
		case <-time.After(dyingTime):
		}
	}
	select {
	case <-p.done:
		return fmt.Errorf("%w (%w)", p.Err(), err)
	default:
		p.Kill()
		return p.quote(err)
	}
}

func (p *Process) quote(err error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if words := lastWords(string(p.tail)); words != "" {
		return fmt.Errorf("%w; its last output: %s", err, words)
	}
	return err
}

// lastWords returns the end of a console's output as one safe line. After a
// kernel panic, that is up to the line with the reason.
func lastWords(console string) string {
	var lines []string
	for line := range strings.Lines(console) {
		if line = strings.TrimSpace(line); line != "" && line != protocol.ReadyLine && !strings.Contains(line, absentPort) {
			lines = append(lines, protocol.Printable(line, quotedWidth))
		}
		if strings.Contains(line, "Kernel panic") {
			break
		}
	}
	return strings.Join(lines[max(0, len(lines)-quotedLines):], " | ")
}
