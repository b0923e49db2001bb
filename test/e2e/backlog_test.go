package e2e

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// pipeOf returns the reading and the writing end of a pipe.
func pipeOf(t *testing.T) (reader, writer *os.File) {
	reader, writer, err := os.Pipe()
	fixture.Check(t, err)
	t.Cleanup(func() { reader.Close(); writer.Close() })
	return reader, writer
}

// withStdio runs a subcommand that leaves a stand-in, which alone then has the two outputs.
func withStdio(t *testing.T, cmd *exec.Cmd, stdin, stdout, stderr *os.File) {
	t.Helper()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, stderr
	fixture.Check(t, cmd.Run())
	stdout.Close()
	stderr.Close()
}

// readSlowly takes 8 KiB a second until hurry is closed, and returns all that it read.
func readSlowly(from io.Reader, hurry <-chan struct{}) <-chan string {
	all := make(chan string, 1)
	go func() {
		var text strings.Builder
		for err := error(nil); err == nil; {
			select {
			case <-hurry:
			case <-time.After(time.Second):
			}
			_, err = io.CopyN(&text, from, 8<<10)
		}
		all <- text.String()
	}()
	return all
}

// awaitStall returns when the container's writers have filled every buffer on the way out.
func awaitStall(t *testing.T, b *fixture.Bundle, writers int) {
	t.Helper()
	const stalled = `written() { for p in $(pidof seq cat); do grep wchar /proc/$p/io; done; }
		before=$(written); sleep 0.5; [ "$before" != "$(written)" ] || echo "$before" | grep -cE '[0-9]{6}'; true`
	fixture.Eventually(t, "the writers have stalled", func() bool { return b.Output(stalled) == fmt.Sprintln(writers) })
}

func expectWhole(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s has %d bytes, and should be the %d that were written", what, len(got), len(want))
	}
}

// stdout has a slow reader and stderr one that never reads. stdin is read ahead.
func TestEveryByteOfStdioComesOnceAroundACheckpoint(t *testing.T) {
	whole := fixture.Seq(250_000)
	b := small(fixture.Shell(t, "seq 250000 >&2 & cat; wait"))
	b.Save()
	stdin, feed := pipeOf(t)
	go func() {
		_, _ = io.WriteString(feed, whole) // The comparisons tell.
		feed.Close()
	}()
	outReader, stdout := pipeOf(t)
	errReader, stderr := pipeOf(t)
	withStdio(t, b.Command("run", "--detach", b.ID), stdin, stdout, stderr)
	hurry := make(chan struct{})
	firstOut := readSlowly(outReader, hurry)
	awaitStall(t, b, 2)
	// A container that is left running may be deleted before its reader has caught up.
	early := b.Checkpoint("--leave-running")
	late := b.Checkpoint()
	close(hurry)
	out, errs := <-firstOut, <-readSlowly(errReader, hurry)

	// A restore that fails must neither print nor take anything.
	refused := b.Twin()
	refused.Spec.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", "sleep 3; exit 1"}}}}
	refused.Save()
	refused.Stdin = stdin
	if got := refused.Call("restore", "--image-path", late, refused.ID); got.Status == 0 || got.Stdout != "" {
		t.Errorf("a restore whose hook fails gave %v", got)
	}

	b.Stdin = stdin
	rest := b.Call("restore", "--image-path", late, b.ID)
	if rest.Status != 0 {
		t.Errorf("the restore gave %v", rest)
	}
	expectWhole(t, "stdout", out+rest.Stdout, whole)
	expectWhole(t, "stderr", errs+rest.Stderr, whole)

	b.Stdin = nil
	expectWhole(t, "stderr around --leave-running", errs+b.Call("restore", "--image-path", early, b.ID).Stderr, whole)
}

func TestEveryByteOfATerminalComesOnceAroundACheckpoint(t *testing.T) {
	b := small(fixture.Shell(t, "stty raw; seq 150000; true"))
	b.Spec.Process.Terminal = true
	b.Save()
	_, first := onTerminal(t, b, "run", "--detach", b.ID)
	awaitStall(t, b, 1)
	image := b.Checkpoint()
	before := readScreen(first)
	_, second := onTerminal(t, b, "restore", "--detach", "--image-path", image, b.ID)
	expectWhole(t, "the terminal", before+readScreen(second), fixture.Seq(150_000))
}
