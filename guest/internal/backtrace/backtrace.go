// Package backtrace turns the registers and the stack of a dead process into
// functions, files and lines.
//
// All that it reads is the workload's, and the parsers that it uses are not
// made for that. It refuses tables that are too large and survives a panic, but
// only a process of its own, with caps on time and memory, makes it safe.
package backtrace

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// MaxFrames bounds a trace.
const MaxFrames = 32

// process is the address space of one that has crashed.
type process struct {
	memory  io.ReaderAt
	modules []*module
}

// Explain walks the stack of a process. files has a file for each of its modules.
// It fails if one that it needs is damaged or too large.
func Explain(s unwind.Process, memory io.ReaderAt, files []io.ReaderAt) (trace unwind.Trace, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			trace, err = unwind.Trace{}, fmt.Errorf("damaged tables: %v", cause)
		}
	}()
	p := &process{memory: memory}
	for i, mapping := range s.Modules {
		m := &module{Module: mapping, file: files[i]}
		if m.Path == unwind.VDSO {
			m.file = io.NewSectionReader(memory, int64(m.Start), int64(m.End-m.Start))
		}
		p.modules = append(p.modules, m)
		trace.Sanitized = trace.Sanitized || m.isSanitizer()
	}

	for at, more := (position{registers: s.Registers, interrupted: true}), true; more && len(trace.Frames) < MaxFrames; {
		m := p.moduleAt(at.pc())
		if m == nil {
			// Only a call through a bad pointer has a caller to find.
			if !at.interrupted {
				break
			}
			at, more = p.leaveLeaf(at)
			continue
		}
		if err := m.addFrames(&trace, at); err != nil {
			return unwind.Trace{}, fmt.Errorf("%q: %w", m.Path, err)
		}
		last := trace.Frames[len(trace.Frames)-1].Function
		if last == "main" || isStartUp(last) {
			break
		}
		at, more = p.leave(at, m)
	}
	trace.Frames = trace.Frames[:min(len(trace.Frames), MaxFrames)]
	return trace, nil
}

// addFrames adds the frames at a position to the trace.
func (m *module) addFrames(trace *unwind.Trace, at position) error {
	if err := m.load(); err != nil {
		return err
	}
	trace.Sanitized = trace.Sanitized || m.hasSanitizer
	frames, err := m.framesAt(at.pc())
	for i, frame := range frames {
		switch {
		case slices.ContainsFunc(trace.Frames, isOwn):
		case !isOwn(frame):
			// Where main has jumped to the library, its caller is the library's too.
			if name := m.entryAt(at.pc(), frame); name != "" && !isStartUp(name) {
				trace.Call = name
			}
		case i == 0 && len(trace.Frames) > 0 && !at.interrupted:
			trace.Call = m.calledBefore(at.registers[unwind.PC], trace.Call)
		}
		trace.Frames = append(trace.Frames, frame)
	}
	return err
}

func isStartUp(function string) bool { return strings.HasPrefix(function, "__libc_start_") }

func isOwn(frame unwind.Frame) bool { return frame.Library == "" }

func (p *process) moduleAt(address uint64) *module {
	for _, m := range p.modules {
		if m.Start <= address && address < m.End {
			return m
		}
	}
	return nil
}
