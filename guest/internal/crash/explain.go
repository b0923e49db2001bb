package crash

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/unwind"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// nullRegion is never mapped. A member or an element of NULL lies in it.
	nullRegion = 64 << 10
	// stackReach is how far below the stack pointer a function may reach.
	stackReach = 4 << 10
	// shadowSize is the least address space in which a sanitizer can start.
	shadowSize = 16 << 40
)

// The values of si_code that matter. Those of a process's signal are below one.
const (
	codeKernel          = 0x80
	codeUnmapped        = 1
	codeIntegerDivision = 1
	codeFloatDivision   = 3
)

// Explain completes the event of a crash or a denied call, which takes a
// helper's time, and closes the snapshot's files.
func (s *Snapshot) Explain(event protocol.Event) protocol.Event {
	trace, err := s.trace()
	if err != nil {
		logrus.WithError(err).Debugf("process %d has no trace", event.PID)
		trace = unwind.Trace{}
	}
	return s.ExplainWith(event, trace, "")
}

// ExplainWith is Explain for a program under valgrind, which has printed the stack, and
// perhaps the address of the fault.
func (s *Snapshot) ExplainWith(event protocol.Event, trace unwind.Trace, address string) protocol.Event {
	for _, file := range s.files {
		file.Close()
	}
	if value, err := strconv.ParseUint(address, 0, 64); err == nil && s.notes != nil {
		// Its stack is not the one that the registers tell of.
		s.notes.signal, s.stack = signalInfo{Code: codeUnmapped, Value: value}, mapping{}
	}
	return s.describe(event, trace)
}

// FaultOf returns a fault that has only a trace's place.
func FaultOf(trace unwind.Trace) *protocol.Fault {
	fault := &protocol.Fault{Call: trace.Call}
	for _, frame := range trace.Frames {
		fault.Frames = append(fault.Frames, protocol.Frame(frame))
	}
	return fault
}

func (s *Snapshot) describe(event protocol.Event, trace unwind.Trace) protocol.Event {
	fault := FaultOf(trace)
	if event.Kind == protocol.EventCrash {
		fault.Signal, event.Detail = unix.SignalName(s.signal), s.reason(trace)
		if address, ok := s.address(); ok {
			fault.Address = fmt.Sprintf("%#x", address)
		}
	} else if s.notes != nil {
		first, second := s.notes.arguments()
		fault.Argument = Argument(event.Detail, first, second)
	}
	event.Fault = fault.Bounded()
	return event
}

// address returns the one that could not be accessed. The CPU gives none for a
// pointer outside its range, and zero would then pass for a null pointer.
func (s *Snapshot) address() (uint64, bool) {
	if s.notes == nil || s.signal != unix.SIGSEGV && s.signal != unix.SIGBUS {
		return 0, false
	}
	return s.notes.signal.Value, s.notes.signal.Code > 0 && s.notes.signal.Code != codeKernel
}

func (s *Snapshot) reason(trace unwind.Trace) string {
	if s.notes == nil {
		return ""
	}
	info, sp := s.notes.signal, s.process.Registers[unwind.SP]
	address, hasAddress := s.address()
	switch {
	case info.Code <= 0 && uint32(info.Value) != s.notes.process.PID:
		return protocol.CrashSent
	case trace.Sanitized && s.addressSpace < shadowSize:
		return protocol.CrashAddressSpace
	case hasAddress && address < nullRegion:
		return protocol.CrashNullPointer
	case hasAddress && address < s.stack.Start && address+stackReach >= sp:
		return protocol.CrashStackOverflow
	case s.signal == unix.SIGFPE && (info.Code == codeIntegerDivision || info.Code == codeFloatDivision):
		return protocol.CrashDivisionByZero
	case s.signal == unix.SIGABRT:
		return abortReason(trace)
	}
	return ""
}

// abortReason tells the C library's own aborts from the program's.
func abortReason(trace unwind.Trace) string {
	passed := func(functions ...string) bool {
		return slices.Contains(functions, trace.Call) || slices.ContainsFunc(trace.Frames, func(f unwind.Frame) bool {
			return f.Library != "" && slices.Contains(functions, f.Function)
		})
	}
	switch {
	case passed("__stack_chk_fail", "__chk_fail"):
		return protocol.CrashBufferOverflow
	case passed("malloc", "calloc", "realloc", "free"):
		return protocol.CrashHeap
	case passed("__assert_fail"):
		return protocol.CrashAssert
	}
	return protocol.CrashAbort
}
