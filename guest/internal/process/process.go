// Package process joins a process in the guest to its stand-in on the host, which
// carries its stdio, signals, events and exit.
package process

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// outputGrace is how long children that outlive a process may go on
	// writing to its output. containerd allows them the same.
	outputGrace = 2 * time.Second
	// maxBuffered is more than a pipe or a terminal holds.
	maxBuffered = 2 << 20
	chunkSize   = 64 << 10
)

// Process is a guest process, joined to its stand-in on the host.
type Process struct {
	*oci.Process
	StandIn *StandIn
	input   *os.File
	outputs map[protocol.StreamKind]*os.File
	copying sync.WaitGroup
	// sentOut and sentErr count the output, once copying is done.
	sentOut, sentErr int64
}

// Launch starts a process in the container once its stand-in is attached.
func (t *StandIns) Launch(ctx context.Context, c *oci.Container, attachment protocol.Attachment, launch oci.Launch) (*Process, error) {
	standIn, err := t.await(ctx, attachment.Process)
	if err != nil {
		return nil, err
	}
	p := &Process{StandIn: standIn, outputs: map[protocol.StreamKind]*os.File{}}
	launch.BareNewlines = attachment.BareNewlines
	if !launch.Spec.Terminal {
		err = p.makePipes(c, &launch, attachment.MergedOutput)
	}
	if err == nil {
		p.Process, err = c.Launch(launch)
	}
	closeAll(launch.Stdin, launch.Stdout, launch.Stderr)
	if err != nil {
		p.closeFiles()
		return nil, err
	}
	if p.Terminal != nil {
		p.input, p.outputs[protocol.StreamStdout] = p.Terminal, p.Terminal
	}
	return p, nil
}

// Abandon ends a process that has not been relayed.
func (p *Process) Abandon() {
	p.Signal(unix.SIGKILL)
	p.Wait()
	p.closeFiles()
}

// Relay starts to carry signals and stdio. Each output goes through limit, and
// onInput is called before anything is written to a pipe for stdin.
func (p *Process) Relay(limit func(io.Writer) io.Writer, onInput func()) {
	go p.obey()
	go p.copyInput(p.StandIn.streams[protocol.StreamStdin], onInput)
	for kind, sent := range map[protocol.StreamKind]*int64{protocol.StreamStdout: &p.sentOut, protocol.StreamStderr: &p.sentErr} {
		p.copying.Go(func() {
			stream := p.StandIn.streams[kind]
			defer stream.Close()
			*sent = copyOutput(limit(stream), p.outputs[kind])
		})
	}
}

func (p *Process) makePipes(c *oci.Container, launch *oci.Launch, merged bool) (err error) {
	if launch.Stdin, p.input, err = os.Pipe(); err != nil {
		return err
	}
	if p.outputs[protocol.StreamStdout], launch.Stdout, err = os.Pipe(); err != nil {
		return err
	}
	if merged {
		launch.Stderr = launch.Stdout
	} else if p.outputs[protocol.StreamStderr], launch.Stderr, err = os.Pipe(); err != nil {
		return err
	}
	// In a user namespace, only then can the process reopen /dev/stdout.
	uid, gid, err := c.RootOwner()
	if err != nil || uid == 0 && gid == 0 {
		return err
	}
	return errors.Join(launch.Stdin.Chown(uid, gid), launch.Stdout.Chown(uid, gid), launch.Stderr.Chown(uid, gid))
}

func (p *Process) closeFiles() {
	closeAll(p.input, p.outputs[protocol.StreamStdout], p.outputs[protocol.StreamStderr])
}

// closeAll closes files, of which any may be nil or closed already.
func closeAll(files ...*os.File) {
	for _, file := range files {
		file.Close()
	}
}

// obey carries out the stand-in's commands, and kills the process when the
// stand-in is gone.
func (p *Process) obey() {
	for {
		select {
		case <-p.StandIn.gone:
			p.Signal(unix.SIGKILL)
			return
		case command := <-p.StandIn.commands:
			switch {
			case command.Signal != 0:
				p.Signal(unix.Signal(command.Signal))
			case command.Resize != nil && p.Terminal != nil:
				resize(p.Terminal, *command.Resize)
			case command.Broken != "":
				closeAll(p.outputs[command.Broken])
			}
		}
	}
}

func resize(terminal *os.File, size protocol.WindowSize) {
	// A terminal that has been closed has no size to keep.
	if raw, err := terminal.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
		})
	}
}

func (p *Process) copyInput(stream io.ReadCloser, onInput func()) {
	var from io.Reader = stream
	if p.Terminal == nil {
		from = announcedReader{stream, onInput}
	}
	_, _ = copyChunks(p.input, from)
	if p.Terminal == nil {
		p.input.Close()
	}
	// This tells the stand-in that nobody reads any longer.
	stream.Close()
}

// announcedReader calls announce before it gives out what it has read.
type announcedReader struct {
	io.Reader
	announce func()
}

func (r announcedReader) Read(buffer []byte) (int, error) {
	n, err := r.Reader.Read(buffer)
	if n > 0 {
		r.announce()
	}
	return n, err
}

// copyOutput sends a process's output until it ends, or until the deadline
// that [Process.Wait] sets. It returns the number of bytes.
func copyOutput(to io.Writer, output *os.File) int64 {
	if output == nil {
		return 0
	}
	sent, err := copyChunks(to, output)
	if !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, unix.EIO) {
		return sent
	}
	// A slow reader on the host may have let the deadline pass with the
	// process's own last words still in the pipe. And a terminal can report its
	// end just ahead of them.
	_ = output.SetReadDeadline(time.Time{})
	rest, _ := copyChunks(to, io.LimitReader(readyBytes{output}, maxBuffered))
	return sent + rest
}

// copyChunks copies as much at a time as a pipe holds.
func copyChunks(to io.Writer, from io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, chunkSize))
}

// readyBytes reads what a non-blocking file holds now, and then ends.
type readyBytes struct{ file *os.File }

func (r readyBytes) Read(buffer []byte) (n int, err error) {
	if raw, err := r.file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), buffer) })
	}
	if n <= 0 {
		return 0, io.EOF
	}
	return n, nil
}

// Wait reaps the process, and returns how it ended and what it used.
func (p *Process) Wait() protocol.Exit {
	exit, err := p.Process.Wait()
	if err != nil {
		logrus.Fatalf("wait for process %d: %v", p.PID, err)
	}
	for _, output := range p.outputs {
		_ = output.SetReadDeadline(time.Now().Add(outputGrace))
	}
	return exit
}

// AwaitOutput returns when the last of an ended process's output has been sent.
func (p *Process) AwaitOutput() { p.copying.Wait() }

// Finish sends the exit after the last of the output, and returns when the
// stand-in has taken both.
func (p *Process) Finish(exit protocol.Exit, result *protocol.RunResult) {
	p.copying.Wait()
	p.StandIn.notifyExit(exit, result, map[protocol.StreamKind]int64{protocol.StreamStdout: p.sentOut, protocol.StreamStderr: p.sentErr})
	if p.Terminal == nil {
		p.input.Close()
	}
	for _, output := range p.outputs {
		// A daemon that the process left behind must not die of SIGPIPE.
		go func() {
			_, _ = io.Copy(io.Discard, output)
			output.Close()
		}()
	}
	<-p.StandIn.gone
}
