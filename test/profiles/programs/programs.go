// Package programs holds programs that crash or use sanitizers, and what a
// profile must make of them whichever compiler built them.
package programs

import (
	"embed"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

//go:embed sources
var files embed.FS

// Mount puts the sources at /programs, and returns their folder on the host.
func Mount(t *testing.T, b *fixture.Bundle) string {
	dir := b.Volume("/programs")
	sources, err := fs.Sub(files, "sources")
	fixture.Check(t, err)
	fixture.Check(t, os.CopyFS(dir, sources))
	return dir
}

// Case is a command, its status, and a pattern for a whole line of its stderr
// or, with no csbx: in it, for any part. In a pattern @name stands for the place
// that crash.c marks so, and @@ for any address.
type Case struct {
	Command string
	Status  int
	Stderr  string
}

// Crashes are for a program that is built from crash.c with -g.
func Crashes(program string) []Case {
	const segv, abrt = `crashed: SIGSEGV at address `, `crashed: SIGABRT `
	const null, clone = segv + `0x0 \(a null pointer\) in `, `\(pid \d+\) was killed for the denied system call clone; .*; it called `
	cases := []Case{
		{"null", 139, null + "parse @parse, called from main @null"},
		{"wild", 139, "crashed: SIGSEGV in parse @parse, called from main .*"},
		{"recursion", 139, segv + `@@ \(a stack overflow\) in recurse @recurse, called from itself`},
		{"thread-recursion", 139, segv + `@@ \(a stack overflow\) in recurse @recurse, called from itself`},
		{"array", 139, segv + `@@ \(a stack overflow\) in large @large, called from main @array`},
		{"division", 136, `crashed: SIGFPE \(a division by zero\) in divide @divide, called from main @division`},
		{"assert", 134, abrt + `\(a failed assert\) in check @check, called from main @assert`},
		{"abort", 134, abrt + `\(an abort\) in give_up @give_up, called from main @abort`},
		{"free", 134, abrt + `\(a bad free or a corrupt heap\) in release @release inside free, called from main @free`},
		{"library", 139, null + "measure @measure inside strlen, called from main @library"},
		{"function", 139, null + "call @call, called from main @function"},
		{"inline", 139, null + "inlined @inlined, called from outer @outer, called from main @inline"},
		{"thread", 139, null + "parse @parse, called from worker @worker"},
		{"handled", 134, abrt + `\(an abort\) in handler @handler, called from parse @parse, called from main @handled`},
		{"system", 159, clone + "system in main @system"},
		{"popen", 159, clone + "popen in main @popen"},
		{"fork", 159, clone + "fork in main @fork"},
		{"socket", 159, `.* call socket; .*; it called socket\(AF_INET, SOCK_STREAM\) in main @socket`},
	}
	for i, c := range cases {
		cases[i].Command = "/.csbx/run ./" + program + " " + c.Command
		cases[i].Stderr = `csbx: "` + program + `" ` + c.Stderr
	}
	return cases
}

// Check runs the cases in /programs of a running container, in a single exec.
func Check(t *testing.T, b *fixture.Bundle, cases []Case, flags ...string) {
	t.Helper()
	// Apart from the command's stderr, the shell has words of its own for a signal.
	script := "cd /programs\n"
	for _, c := range cases {
		script += fmt.Sprintf("(%s) 2>/tmp/stderr.$$ >/dev/null; echo \"=case= $?\"; cat /tmp/stderr.$$\n", c.Command)
	}
	got := b.Exec(script, flags...)
	outputs := strings.Split(got.Stdout, "=case= ")[1:]
	if len(outputs) != len(cases) {
		t.Fatal(got)
	}
	for i, c := range cases {
		status, stderr, _ := strings.Cut(outputs[i], "\n")
		if want := pattern(t, c.Stderr); status != fmt.Sprint(c.Status) || !want.MatchString(stderr) {
			t.Errorf("%s: got %s and\n%.3000s\nwant %d and\n%s", c.Command, status, stderr, c.Status, want)
		}
	}
}

func pattern(t *testing.T, text string) *regexp.Regexp {
	source, err := files.ReadFile("sources/crash.c")
	fixture.Check(t, err)
	lines := strings.Split(string(source), "\n")
	text = regexp.MustCompile(`@\w+`).ReplaceAllStringFunc(text, func(mark string) string {
		return fmt.Sprint(`at crash\.c:`, 1+slices.IndexFunc(lines, func(line string) bool { return strings.HasSuffix(line, "// "+mark) }))
	})
	if strings.HasPrefix(text, "csbx: ") {
		text = "(?m)^" + text + "$"
	}
	return regexp.MustCompile(strings.ReplaceAll(text, "@@", "0x[0-9a-f]+"))
}
