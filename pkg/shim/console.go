package shim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/containerd/console"
	"github.com/containerd/containerd/pkg/process"
	"github.com/containerd/fifo"
	runc "github.com/containerd/go-runc"
	"github.com/sirupsen/logrus"
)

// consoles connects the terminals of processes to their clients. It implements
// containerd's stdio.Platform.
type consoles struct {
	poller *console.Epoller
}

func newConsoles() (consoles, error) {
	poller, err := console.NewEpoller()
	if err != nil {
		return consoles{}, fmt.Errorf("create a poller for terminals: %w", err)
	}
	go poller.Wait() //nolint:errcheck // It returns when the poller is closed.
	return consoles{poller}, nil
}

// CopyConsole starts copying both ways. drained is held until the output ends.
func (c consoles) CopyConsole(ctx context.Context, master console.Console, id, stdin, stdout, _ string, drained *sync.WaitGroup) (console.Console, error) {
	output, err := openOutput(ctx, id, stdout)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open terminal output %s: %w", stdout, err), master.Close())
	}
	terminal, err := c.poller.Add(master)
	if err != nil {
		return nil, errors.Join(err, output.Close(), master.Close())
	}
	hangUp := sync.OnceFunc(func() {
		_ = terminal.Shutdown(c.poller.CloseConsole) // It may have been shut down at the exit.
		_ = terminal.Close()
	})

	input := io.NopCloser(nil)
	if stdin != "" {
		// The FIFO must outlive the request, so it does not get the request's context.
		input, err = fifo.OpenFifo(context.Background(), stdin, syscall.O_RDONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			hangUp()
			return nil, errors.Join(fmt.Errorf("open terminal input %s: %w", stdin, err), output.Close())
		}
		go func() {
			_, _ = io.Copy(terminal, input)
			hangUp() // The client has gone, however the copy ended.
		}()
	}
	drained.Go(func() {
		// A terminal's output ends with an error, which can come just ahead of its last bytes.
		if _, err := io.Copy(output, terminal); errors.Is(err, syscall.EIO) {
			_, _ = io.Copy(output, terminal)
		}
		hangUp()
		if err := errors.Join(output.Close(), input.Close()); err != nil {
			logrus.WithError(err).Debugf("close the terminal of %s", id)
		}
	})
	return terminal, nil
}

// ShutdownConsole lets the output end once it has been read.
func (c consoles) ShutdownConsole(_ context.Context, master console.Console) error {
	terminal, ok := master.(*console.EpollConsole)
	if !ok {
		return nil
	}
	return terminal.Shutdown(c.poller.CloseConsole)
}

// Close stops the poller.
func (c consoles) Close() error {
	return c.poller.Close()
}

// openOutput opens a FIFO's path, a file:// URI or a binary:// logger.
func openOutput(ctx context.Context, id, target string) (io.WriteCloser, error) {
	if target == "" {
		return os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	}
	uri, err := url.Parse(target)
	if err != nil {
		return nil, err
	}
	switch uri.Scheme {
	case "", "fifo":
		// As a reader too, the shim keeps the FIFO writable while the daemon restarts.
		return os.OpenFile(uri.Path, os.O_RDWR, 0)
	case "file":
		if err := os.MkdirAll(filepath.Dir(uri.Path), 0o755); err != nil {
			return nil, err
		}
		return os.OpenFile(uri.Path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	case "binary":
		return startLogger(ctx, id, uri)
	default:
		return nil, fmt.Errorf("unknown scheme %q", uri.Scheme)
	}
}

// logger is the input of a logging program, which exits when that is closed.
type logger struct {
	*os.File
	stderr *os.File
}

func startLogger(ctx context.Context, id string, uri *url.URL) (io.WriteCloser, error) {
	pipes, err := process.NewBinaryIO(ctx, id, uri)
	if err != nil {
		return nil, err
	}
	// The pipes give up their write ends only to a command.
	var ends exec.Cmd
	pipes.Set(&ends)
	if err := pipes.(runc.StartCloser).CloseAfterStart(); err != nil {
		return nil, errors.Join(err, pipes.Close())
	}
	return logger{ends.Stdout.(*os.File), ends.Stderr.(*os.File)}, nil
}

func (l logger) Close() error {
	return errors.Join(l.File.Close(), l.stderr.Close())
}
