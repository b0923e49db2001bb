package manual

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/yuin/goldmark/ast"
)

// Guide is a page, with all that a test must know to follow it.
type Guide struct {
	Path string
	// Varies matches what differs from one run to the next, such as a pid.
	Varies *regexp.Regexp
	// Terse says that the page shows no output, so that its commands need only succeed.
	Terse bool
	// Causes maps a part of each of the page's messages to commands that print it.
	Causes map[string]string
	// Exceptions are all the commands that are not run as they are written.
	Exceptions []Exception
}

// Exception changes each step that has Text, for something that a test cannot have.
type Exception struct {
	Text string
	// Instead takes the place of Text, and the output is still compared.
	Instead string
	// Skip leaves the whole step out.
	Skip   bool
	Reason string
}

// step is a script, and what it should print.
type step struct {
	place string
	// written is the block as the page has it.
	written        string
	script, output string
	mayFail        bool
	// skipped is the reason, if it is not run.
	skipped string
}

const anyLines = "...\n"

// Check names each block that following the guide would not run, and each exception
// that is no longer needed. It runs nothing.
func (g Guide) Check() error {
	_, err := g.steps()
	return err
}

func (g Guide) steps() (steps []step, err error) {
	p, err := readPage(g.Path)
	faults := []error{err}
	for _, block := range find[*ast.CodeBlock](p.root) {
		faults = append(faults, fmt.Errorf("%s: no test runs an indented block; fence it", p.place(block)))
	}
	for _, span := range find[*ast.CodeSpan](p.root) {
		if strings.HasPrefix(p.words(span), "sudo ") {
			faults = append(faults, fmt.Errorf("%s: no test runs a command within a line; give it a block", p.place(span)))
		}
	}
	for _, block := range find[*ast.FencedCodeBlock](p.root) {
		if p.language(block) == "text" && p.language(block.PreviousSibling()) == "sh" {
			continue
		}
		s, err := g.step(p, block)
		steps, faults = append(steps, s), append(faults, err)
	}
	for _, e := range g.Exceptions {
		if e.Reason == "" || !slices.ContainsFunc(steps, has(e.Text)) {
			faults = append(faults, fmt.Errorf("%s: the exception for %q has no reason, or no step", g.Path, e.Text))
		}
		for i := range steps {
			steps[i].except(e)
		}
	}
	for part := range g.Causes {
		if !slices.ContainsFunc(steps, has(part)) {
			faults = append(faults, fmt.Errorf("%s: no message has %q", g.Path, part))
		}
	}
	return steps, errors.Join(faults...)
}

var savedAs = regexp.MustCompile("\\bas\\s`([\\w./-]+)`")

func (g Guide) step(p page, block ast.Node) (step, error) {
	s := step{place: p.place(block), written: p.lines(block)}
	switch p.language(block) {
	case "sh":
		s.script, s.mayFail = s.written, strings.Contains(s.written, "$?")
		if next := block.NextSibling(); p.language(next) == "text" {
			s.output = p.lines(next)
		} else if g.Terse {
			s.output = anyLines
		}
		return s, nil
	case "text":
		for part, cause := range g.Causes {
			if strings.Contains(s.written, part) {
				s.script, s.output, s.mayFail = cause, anyLines+s.written+anyLines, true
				return s, nil
			}
		}
		return s, fmt.Errorf("%s: no test causes this message", s.place)
	}
	if above, ok := block.PreviousSibling().(*ast.Paragraph); ok {
		if name := savedAs.FindStringSubmatch(p.lines(above)); name != nil {
			s.script = fmt.Sprintf("printf %%s %s >%s", quote(s.written), name[1])
			return s, nil
		}
	}
	return s, fmt.Errorf("%s: no test uses this block; make it sh, or have its paragraph say \"as `FILE`\"", s.place)
}

func has(text string) func(step) bool {
	return func(s step) bool { return strings.Contains(s.written, text) }
}

func (s *step) except(e Exception) {
	if !e.Skip {
		s.script = strings.ReplaceAll(s.script, e.Text, e.Instead)
	} else if has(e.Text)(*s) {
		s.skipped = e.Reason
	}
}

func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

// shows tells whether a page's output stands for the real one.
func (g Guide) shows(shown, printed string) bool {
	if printed != "" && !strings.HasSuffix(printed, "\n") {
		printed += "\n" // A block cannot show that.
	}
	if g.Varies != nil {
		shown, printed = g.Varies.ReplaceAllString(shown, "\x00"), g.Varies.ReplaceAllString(printed, "\x00")
	}
	pattern := "^"
	for line := range strings.Lines(shown) {
		if line == anyLines {
			pattern += `(?:.*\n)*`
		} else {
			pattern += strings.ReplaceAll(regexp.QuoteMeta(line), `\.\.\.`, ".*")
		}
	}
	return regexp.MustCompile(pattern + "$").MatchString(printed)
}
