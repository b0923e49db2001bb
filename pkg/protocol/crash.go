package protocol

import "encoding/json"

// The details of an [EventCrash]. One with none has only its signal to tell.
const (
	CrashNullPointer    = "null-pointer"
	CrashStackOverflow  = "stack-overflow"
	CrashDivisionByZero = "division-by-zero"
	CrashAbort          = "abort"
	CrashAssert         = "failed-assert"
	CrashBufferOverflow = "buffer-overflow"
	CrashHeap           = "corrupt-heap"
	// CrashSent is for a signal from another process.
	CrashSent = "sent"
	// CrashAddressSpace is for a sanitizer that could not reserve its memory.
	CrashAddressSpace = "address-space-limit"
)

// The tools whose findings are told apart from the others'.
const (
	UndefinedBehaviorSanitizer = "UndefinedBehaviorSanitizer"
	Valgrind                   = "valgrind"
)

// LeakCheckFlag is the argument of a clone with which a leak check starts.
const LeakCheckFlag = "CLONE_UNTRACED"

// Fault says where a process was when it crashed, made a denied call, or was caught
// by a sanitizer.
type Fault struct {
	// Sanitizer is the tool that made a finding, and Message is its line on that,
	// where it says more than the event's detail.
	Sanitizer string `json:"sanitizer,omitempty"`
	Message   string `json:"message,omitempty"`
	// ExitStatus is that of a process which failed after this, its last finding.
	ExitStatus int `json:"exitStatus,omitempty"`
	// Signal is a name, such as SIGSEGV.
	Signal string `json:"signal,omitempty"`
	// Address is the one that could not be accessed. It is in hexadecimal, since
	// many readers of JSON would round the number.
	Address string `json:"address,omitempty"`
	// Argument is what a denied call was asked for, such as a socket's family.
	Argument string `json:"argument,omitempty"`
	// Call is the library function that the program had called, if it was in one.
	Call string `json:"call,omitempty"`
	// Frames start with the innermost.
	Frames []Frame `json:"frames,omitempty"`
}

// Frame is a function on the stack. What is not known is left empty.
type Frame struct {
	Function string `json:"function,omitempty"`
	File     string `json:"file,omitempty"`
	Line     int    `json:"line,omitempty"`
	// Library names the system's library that has the function. It is empty for
	// the program's own code.
	Library string `json:"library,omitempty"`
}

// The bounds on a [Fault], in bytes.
const (
	maxFaultWord  = 64
	maxFrameText  = 128
	maxMessage    = 192
	maxFramesSize = 4 << 10
)

// Bounded returns a copy of the fault whose text is safe to print, with as many
// of its frames as fit in 4 KiB of JSON. For nil it returns nil.
func (f *Fault) Bounded() *Fault {
	if f == nil {
		return nil
	}
	bounded := &Fault{
		Sanitizer: Printable(f.Sanitizer, maxFaultWord), Message: Printable(f.Message, maxMessage), ExitStatus: f.ExitStatus,
		Signal: Printable(f.Signal, maxFaultWord), Address: Printable(f.Address, maxFaultWord),
		Argument: Printable(f.Argument, maxFaultWord), Call: Printable(f.Call, maxFaultWord),
	}
	size := 0
	for _, frame := range f.Frames {
		// The end of a path says more than its start.
		if extra := len(frame.File) - maxFrameText; extra > 0 {
			frame.File = "..." + frame.File[extra+len("..."):]
		}
		frame = Frame{
			Function: Printable(frame.Function, maxFrameText), File: Printable(frame.File, maxFrameText),
			Line: max(frame.Line, 0), Library: Printable(frame.Library, maxFaultWord),
		}
		encoded, _ := json.Marshal(frame) // Nothing in a frame can fail to encode.
		if size += len(encoded) + len(","); size > maxFramesSize {
			break
		}
		bounded.Frames = append(bounded.Frames, frame)
	}
	return bounded
}
