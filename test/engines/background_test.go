package engines

import (
	"bytes"
	"context"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"

	"github.com/containerd/console"

	"github.com/csbx/csbx/test/internal/daemon"
)

// background is a client that keeps running while the case goes on.
type background struct {
	s   *session
	cmd *exec.Cmd
	// input is the client's stdin, and terminal its pty's master, if it has one.
	input    io.Writer
	terminal console.Console

	mu     sync.Mutex
	output bytes.Buffer
}

func (s *session) newBackground(words string, args ...string) *background {
	ctx, cancel := context.WithTimeout(context.Background(), 2*daemon.Patience())
	s.t.Cleanup(cancel)
	b := &background{s: s, cmd: s.host.Command(ctx, s.command(words, args...)...)}
	// The client is a child of the command, so the whole group has to go.
	b.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	b.cmd.Cancel = func() error { return syscall.Kill(-b.cmd.Process.Pid, syscall.SIGKILL) }
	return b
}

// spawn starts a client on pipes.
func (s *session) spawn(words string, args ...string) *background {
	s.t.Helper()
	b := s.newBackground(words, args...)
	b.cmd.Stdout, b.cmd.Stderr = b, b
	var err error
	b.input, err = b.cmd.StdinPipe()
	s.check(err)
	s.check(b.cmd.Start())
	return b
}

// spawnOnTerminal starts a client on a terminal of 50 rows and 190 columns.
func (s *session) spawnOnTerminal(words string, args ...string) *background {
	s.t.Helper()
	master, path, err := console.NewPty()
	s.check(err)
	s.t.Cleanup(func() { master.Close() })
	s.check(master.Resize(console.WinSize{Height: 50, Width: 190}))
	slave, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
	s.check(err)
	defer slave.Close()

	b := s.newBackground(words, args...)
	b.input, b.terminal = master, master
	b.cmd.Stdin, b.cmd.Stdout, b.cmd.Stderr = slave, slave, slave
	b.cmd.SysProcAttr.Setctty = true
	s.check(b.cmd.Start())
	go io.Copy(b, master) //nolint:errcheck // A terminal's output ends with an error.
	return b
}

func (b *background) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.output.Write(p)
}

func (b *background) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.output.String()
}

// await waits until the output has the text.
func (b *background) await(text string) {
	b.s.t.Helper()
	b.s.waitFor("the output", text, func() string {
		if output := b.String(); !strings.Contains(output, text) {
			return output
		}
		return text
	})
}

func (b *background) send(text string) {
	b.s.t.Helper()
	_, err := io.WriteString(b.input, text)
	b.s.check(err)
}

// wait returns the client's exit code.
func (b *background) wait() int {
	_ = b.cmd.Wait() // The exit code says it all.
	return b.cmd.ProcessState.ExitCode()
}
