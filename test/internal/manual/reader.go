package manual

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

// Command makes a process where the reader works, as the method of a daemon.Host does.
type Command func(ctx context.Context, args ...string) *exec.Cmd

// Reader types a guide's steps into one shell, so that its directory, variables and
// functions last from one to the next. A test fails if it ends with steps left.
type Reader struct {
	t      testing.TB
	guide  Guide
	left   []step
	input  io.Writer
	output *os.File
}

// endOfStep precedes the status of a step's last failed command, or 0.
const endOfStep = "\x1eend of step: "

// Open starts the shell, and runs no step yet.
func (g Guide) Open(t testing.TB, command Command) *Reader {
	t.Helper()
	steps, err := g.steps()
	fixture.Check(t, err)
	output, sink, err := os.Pipe()
	fixture.Check(t, err)
	defer sink.Close()
	shell := command(t.Context(), "bash", "-O", "expand_aliases")
	shell.Stdout, shell.Stderr = sink, sink
	input, err := shell.StdinPipe()
	fixture.Check(t, err)
	fixture.Check(t, shell.Start())
	r := &Reader{t: t, guide: g, left: steps, input: input, output: output}
	t.Cleanup(func() {
		_, _, _ = input.Close(), shell.Wait(), output.Close() // The context has killed it.
		if len(r.left) > 0 && !t.Failed() && !t.Skipped() {
			t.Errorf("%s: the test ends before this step", r.left[0].place)
		}
	})
	return r
}

// UpTo runs the steps before the next one that has the text.
func (r *Reader) UpTo(text string) {
	r.t.Helper()
	count := slices.IndexFunc(r.left, has(text))
	if count < 0 {
		r.t.Fatalf("%s: no step that is left has %q", r.guide.Path, text)
	}
	for range count {
		r.Next()
	}
}

// Finish runs all steps that are left.
func (r *Reader) Finish() {
	r.t.Helper()
	for len(r.left) > 0 {
		r.Next()
	}
}

// Next runs one step, and returns what it has printed.
func (r *Reader) Next() string {
	r.t.Helper()
	s := r.left[0]
	r.left = r.left[1:]
	if s.skipped != "" {
		r.t.Logf("%s is left out: %s", s.place, s.skipped)
		return ""
	}
	printed := r.run(s)
	if !r.guide.shows(s.output, printed) {
		r.t.Errorf("%s: the page shows another output:\n%s", s.place, s.output)
	}
	return printed
}

// Run types commands of the test's own, which must succeed, and returns what they print.
func (r *Reader) Run(script string) string {
	r.t.Helper()
	return r.run(step{place: "the test", script: script})
}

func (r *Reader) run(s step) string {
	r.t.Helper()
	began := time.Now()
	_, err := fmt.Fprintf(r.input, "failure=0; trap 'failure=$?' ERR; eval %s </dev/null; echo %s$failure\n", quote(s.script), quote(endOfStep))
	fixture.Check(r.t, err)
	fixture.Check(r.t, r.output.SetReadDeadline(began.Add(fixture.Patience)))
	var printed, status string
	for lines, ended := bufio.NewReader(r.output), false; !ended && err == nil; {
		var line string
		line, err = lines.ReadString('\n')
		line, status, ended = strings.Cut(line, endOfStep)
		printed += line
	}
	r.t.Logf("%s, in %.1f s:\n%s\n--- prints:\n%.20000s", s.place, time.Since(began).Seconds(), strings.TrimSpace(s.script), printed)
	if err != nil {
		r.t.Fatalf("%s does not end: %v", s.place, err)
	}
	if status = strings.TrimSpace(status); status != "0" && !s.mayFail {
		r.t.Fatalf("%s: a command fails with status %s", s.place, status)
	}
	return printed
}
