package crash

import (
	"fmt"
	"slices"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/crash/scene"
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
	codeIntegerDivision = 1
	codeFloatDivision   = 3
)

// Explain completes the event of a crash or a denied call, which takes a
// helper's time, and closes the remains.
func (r *Remains) Explain(event protocol.Event) protocol.Event {
	trace, err := r.trace()
	if err != nil {
		logrus.WithError(err).Debugf("process %d has no trace", event.PID)
		trace = scene.Trace{}
	}
	for _, file := range r.files {
		file.Close()
	}
	return r.describe(event, trace)
}

func (r *Remains) describe(event protocol.Event, trace scene.Trace) protocol.Event {
	fault := &protocol.Fault{Call: trace.Call}
	for _, frame := range trace.Frames {
		fault.Frames = append(fault.Frames, protocol.Frame(frame))
	}
	if event.Kind == protocol.EventCrash {
		fault.Signal, event.Detail = unix.SignalName(r.signal), r.reason(trace)
		if address, ok := r.address(); ok {
			fault.Address = fmt.Sprintf("%#x", address)
		}
	} else if r.notes != nil {
		fault.Argument = argument(event.Detail, *r.notes)
	}
	event.Fault = fault.Bounded()
	return event
}

// address returns the one that could not be accessed. The CPU gives none for a
// pointer outside its range, and zero would then pass for a null pointer.
func (r *Remains) address() (uint64, bool) {
	if r.notes == nil || r.signal != unix.SIGSEGV && r.signal != unix.SIGBUS {
		return 0, false
	}
	return r.notes.signal.Value, r.notes.signal.Code > 0 && r.notes.signal.Code != codeKernel
}

func (r *Remains) reason(trace scene.Trace) string {
	if r.notes == nil {
		return ""
	}
	info, sp := r.notes.signal, r.scene.Registers[scene.SP]
	address, hasAddress := r.address()
	switch {
	case info.Code <= 0 && uint32(info.Value) != r.notes.process.PID:
		return protocol.CrashSent
	case trace.Sanitized && r.addressSpace < shadowSize:
		return protocol.CrashAddressSpace
	case hasAddress && address < nullRegion:
		return protocol.CrashNullPointer
	case hasAddress && address < r.stack.Start && address+stackReach >= sp:
		return protocol.CrashStackOverflow
	case r.signal == unix.SIGFPE && (info.Code == codeIntegerDivision || info.Code == codeFloatDivision):
		return protocol.CrashDivisionByZero
	case r.signal == unix.SIGABRT:
		return abortReason(trace)
	}
	return ""
}

// abortReason tells the C library's own aborts from the program's.
func abortReason(trace scene.Trace) string {
	passed := func(functions ...string) bool {
		return slices.Contains(functions, trace.Call) || slices.ContainsFunc(trace.Frames, func(f scene.Frame) bool {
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
