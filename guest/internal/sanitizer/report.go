package sanitizer

import (
	"cmp"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/tap"
	"github.com/csbx/csbx/guest/internal/unwind"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// maxFindings bounds those that a process has waiting, and maxFrames their stacks.
	maxFindings = 16
	maxFrames   = 32
)

// Finding is one report of a tool.
type Finding struct {
	PID     int
	Command string
	// Tool is its own name for itself, and Kind that for the finding.
	Tool, Kind       string
	Message, Address string
	// ExitStatus is that of a process which failed after this, its last finding.
	ExitStatus int
	// Stack is the report's first.
	Stack []unwind.PrintedFrame

	user user
	// hasStack says that Stack has begun, and pastStack that it is over.
	hasStack, pastStack bool
	pastSummary         bool
	whole, delivered    bool
}

// reporter reads the reports of one process.
type reporter struct {
	findings []*Finding
	// current takes the frames that come.
	current *Finding
	// crash and program are what valgrind has said.
	crash   *Finding
	program string
}

func (r *reporter) isReporting() bool { return r.current != nil || r.program != "" }

// read takes a write. A tool signs each report with its pid, which tells it from a
// program that prints a log.
func (r *reporter) read(c tap.Call) {
	for line := range strings.Lines(c.Text) {
		text, ended := strings.CutSuffix(line, "\n")
		if !ended {
			return // The tap has cut it.
		}
		text = withoutColour(text)
		if rest, signed := cutSignature(text, c.LocalPID); signed {
			r.readSigned(c, rest)
		} else if rest, signed := strings.CutSuffix(text, " (pid="+strconv.Itoa(c.LocalPID)+")"); signed {
			r.readHeading(c, rest)
		} else if summary, ok := strings.CutPrefix(text, "SUMMARY: "); ok {
			r.readSummary(summary)
		} else if frame, first, ok := parseFrame(text); ok {
			r.addFrame(frame, first)
		} else if int(c.First) == unix.Stderr && line == c.Text {
			// Its lines have no pid, but each is a write of its own.
			r.readUndefined(c, text)
		}
	}
}

// withoutColour drops the sequences that set a terminal's colours.
func withoutColour(text string) string {
	var plain strings.Builder
	for found := true; found; {
		var before string
		before, text, found = strings.Cut(text, "\x1b[")
		plain.WriteString(before)
		text = strings.TrimPrefix(strings.TrimLeft(text, "0123456789;"), "m")
	}
	return plain.String()
}

// cutSignature returns what follows ==PID==. A name or a time may come before the number.
func cutSignature(line string, pid int) (rest string, ok bool) {
	before, rest, ok := strings.Cut(line, strconv.Itoa(pid)+"==")
	return rest, ok && strings.HasPrefix(before, "==") && (strings.HasSuffix(before, "==") || strings.HasSuffix(before, " "))
}

func (r *reporter) begin(c tap.Call, f Finding) *Finding {
	f.PID, f.Command, f.user = c.PID, cmp.Or(r.program, c.Command), user{c.UID, c.GID}
	if r.current != nil {
		r.current.whole = true
	}
	r.current = &f
	return r.current
}

func (r *reporter) add(c tap.Call, f Finding) {
	// The first say most, and the last may be fatal.
	r.findings = append(r.findings[:min(len(r.findings), maxFindings-1)], r.begin(c, f))
}

func (r *reporter) readSigned(c tap.Call, text string) {
	if !r.readHeading(c, strings.TrimPrefix(text, " ")) && strings.HasPrefix(text, " ") {
		r.readValgrind(c, text[1:])
	}
}

// readHeading takes a line such as "ERROR: AddressSanitizer: SEGV on unknown address 0x0".
func (r *reporter) readHeading(c tap.Call, text string) bool {
	level, text, _ := strings.Cut(text, ": ")
	tool, kind, _ := strings.Cut(text, ": ")
	tools := []string{"AddressSanitizer", "LeakSanitizer", "MemorySanitizer", "ThreadSanitizer", protocol.UndefinedBehaviorSanitizer, "libFuzzer"}
	if level != "ERROR" && level != "WARNING" || !slices.Contains(tools, tool) {
		return false
	}
	f := Finding{Tool: tool, Address: addressIn(kind)}
	for _, end := range []string{" on ", " after ", " (", ":"} {
		kind, _, _ = strings.Cut(kind, end)
	}
	f.Kind = kind
	r.add(c, f)
	return true
}

func addressIn(text string) string {
	_, text, _ = strings.Cut(text, " address 0x")
	digits, _, _ := strings.Cut(text, " ")
	if address, err := strconv.ParseUint(digits, 16, 64); err == nil {
		return "0x" + strconv.FormatUint(address, 16)
	}
	return ""
}

// readSummary ends a report. For these tools it has the kind in a word, where the
// heading may have a sentence.
func (r *reporter) readSummary(text string) {
	tool, text, _ := strings.Cut(text, ": ")
	if f := r.current; f != nil && !f.pastSummary {
		if tool == f.Tool && (tool == "AddressSanitizer" || tool == protocol.UndefinedBehaviorSanitizer) {
			f.Kind, _, _ = strings.Cut(text, " ")
		}
		f.pastStack, f.pastSummary, f.whole = true, true, true
	}
}

// readUndefined takes a line such as "a.c:3:5: runtime error: division by zero".
func (r *reporter) readUndefined(c tap.Call, text string) {
	place, message, ok := strings.Cut(text, ": runtime error: ")
	// Interpreters have these words too, but give no column.
	file, line, column := parsePlace(place)
	if !ok || column == 0 && place != "<unknown>" {
		return
	}
	// It prints no stack and no summary unless it is asked to.
	f := Finding{Tool: protocol.UndefinedBehaviorSanitizer, Kind: "undefined-behavior", Message: message, whole: true}
	if line > 0 {
		f.Stack = []unwind.PrintedFrame{{Frame: unwind.Frame{File: file, Line: line}}}
	}
	r.add(c, f)
}

// valgrindKinds are the words by which its manual tells the errors apart.
var valgrindKinds = []string{
	"Invalid read", "Invalid write", "Invalid free", "Mismatched free", "Syscall param", "Source and destination overlap",
	"Conditional jump or move depends on uninitialised value", "Use of uninitialised value", "Jump to the invalid address",
	"fishy (possibly negative) value", "definitely lost in loss record", "Possible data race",
}

func (r *reporter) readValgrind(c tap.Call, text string) {
	if frame, first, ok := parseValgrindFrame(text); ok {
		r.addFrame(frame, first)
		return
	}
	if f := r.current; f != nil && f.hasStack {
		f.pastStack, f.whole = true, true
	}
	kind := slices.IndexFunc(valgrindKinds, func(kind string) bool { return strings.Contains(text, kind) })
	switch command, isCommand := strings.CutPrefix(text, "Command: "); {
	case isCommand:
		// The kernel knows the process by the name of valgrind's tool.
		program, _, _ := strings.Cut(command, " ")
		r.program = path.Base(program)
	case strings.HasPrefix(text, "Process terminating with default action of signal "):
		r.crash = r.begin(c, Finding{Tool: protocol.Valgrind})
	case kind >= 0:
		r.add(c, Finding{Tool: protocol.Valgrind, Kind: strings.TrimSuffix(valgrindKinds[kind], " in loss record"), Message: text})
	case r.crash != nil && r.crash == r.current && !r.crash.hasStack:
		r.crash.Address = addressIn(text)
	}
}

func (r *reporter) addFrame(frame unwind.PrintedFrame, first bool) {
	switch f := r.current; {
	case f == nil || f.pastStack:
	case first && f.hasStack:
		f.pastStack = true
	case first:
		f.Stack, f.hasStack = []unwind.PrintedFrame{frame}, true
	case f.hasStack && len(f.Stack) < maxFrames:
		f.Stack = append(f.Stack, frame)
	}
}

// fail gives the last finding the status of its process, and has it delivered again.
func (r *reporter) fail(status int) {
	if len(r.findings) > 0 {
		last := r.findings[len(r.findings)-1]
		last.ExitStatus, last.delivered = status, false
	}
}

// take returns the findings that are new and whole, as all are of a process that has ended.
func (r *reporter) take(ended bool) (taken []Finding) {
	for _, f := range r.findings {
		// A heading alone is about the tool, which may have been unable to start.
		isFinding := len(f.Stack) > 0 || f.pastSummary || f.Message != ""
		if !f.delivered && (f.whole || ended) && isFinding {
			f.delivered = true
			taken = append(taken, *f)
		}
	}
	r.findings = r.findings[max(0, len(r.findings)-1):]
	return taken
}
