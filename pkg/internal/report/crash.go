package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// maxCallers bounds the callers that a verdict names. The event has more.
const maxCallers = 2

// crashReasons put the detail of a crash in words.
var crashReasons = map[string]string{
	protocol.CrashNullPointer:    "a null pointer",
	protocol.CrashStackOverflow:  "a stack overflow",
	protocol.CrashDivisionByZero: "a division by zero",
	protocol.CrashAbort:          "an abort",
	protocol.CrashAssert:         "a failed assert",
	protocol.CrashBufferOverflow: "a buffer overflow",
	protocol.CrashHeap:           "a bad free or a corrupt heap",
	protocol.CrashSent:           "sent by another process",
	protocol.CrashAddressSpace:   "its sanitizer cannot start under the address-space limit",
}

func faultOf(event protocol.Event) protocol.Fault { return *cmp.Or(event.Fault, &protocol.Fault{}) }

// isCrashWith tells whether the event is a crash that gives this exit status.
func isCrashWith(event protocol.Event, status int) bool {
	name := unix.SignalName(syscall.Signal(status - 128))
	return event.Kind == protocol.EventCrash && name != "" && name == faultOf(event).Signal
}

// describeCrash completes a sentence about the process.
func describeCrash(event protocol.Event) string {
	fault := faultOf(event)
	text := "crashed"
	if fault.Signal != "" {
		text += ": " + fault.Signal
	}
	if fault.Address != "" {
		text += " at address " + fault.Address
	}
	if reason, known := crashReasons[event.Detail]; known {
		text += " (" + reason + ")"
	}
	if event.Detail == protocol.CrashAddressSpace {
		return text
	}
	return text + describeStack(fault)
}

// describeStack names the program's innermost frame and its callers, after a space.
func describeStack(fault protocol.Fault) (text string) {
	own := ownFrames(fault)
	switch {
	case len(own) == 0:
	case own[0].Function == "" && own[0].File != "":
		text = fmt.Sprintf(" at %s:%d", own[0].File, own[0].Line)
	default:
		text = " in " + place(own[0])
	}
	// For these the reason has named the call.
	named := slices.Contains([]string{"abort", "__assert_fail", "__stack_chk_fail"}, fault.Call)
	if len(fault.Frames) > 0 && fault.Frames[0].Library != "" && !named {
		text += " inside " + cmp.Or(plainCall(fault.Call), fault.Frames[0].Library)
	}
	for i := 1; i < min(len(own), 1+maxCallers); i++ {
		if own[i].Function == own[i-1].Function {
			return text + ", called from itself"
		}
		text += ", called from " + place(own[i])
	}
	return text
}

func crashRemedy(event protocol.Event) string {
	own := ownFrames(faultOf(event))
	switch {
	case event.Detail == protocol.CrashAddressSpace:
		return `start it with /.csbx/run --sanitize under c-build, or set limits.address_space = "unlimited"`
	case len(own) > 0 && own[0].File == "":
		return "compile with -g to get file and line"
	}
	return ""
}

// describeCaller says what a program wrote to make a denied call, or returns "".
func describeCaller(event protocol.Event) string {
	fault := faultOf(event)
	call, own := plainCall(fault.Call), ownFrames(fault)
	if fault.Argument != "" && (call == "" || call == "syscall" || call == event.Detail) {
		call = event.Detail + "(" + fault.Argument + ")"
	} else if fault.Argument != "" {
		call += ", which needs " + event.Detail + "(" + fault.Argument + "),"
	}
	switch {
	case call != "" && len(own) > 0:
		return "it called " + call + " in " + place(own[0])
	case call != "":
		return "it called " + strings.TrimSuffix(call, ",")
	case len(own) > 0:
		return "the call is in " + place(own[0])
	}
	return ""
}

// plainCall undoes the names that the C library's headers give to a function.
func plainCall(name string) string {
	for _, prefix := range []string{"__isoc99_", "__isoc23_"} {
		name = strings.TrimPrefix(name, prefix)
	}
	if checked, ok := strings.CutSuffix(name, "_chk"); ok {
		return strings.TrimPrefix(checked, "__")
	}
	return name
}

// ownFrames returns those of the program's own code.
func ownFrames(fault protocol.Fault) []protocol.Frame {
	own := slices.DeleteFunc(slices.Clone(fault.Frames), func(f protocol.Frame) bool { return f.Library != "" })
	// Of a stripped program, one frame says all that there is to say.
	if i := slices.Index(own, protocol.Frame{}); i >= 0 {
		own = own[:max(i, 1)]
	}
	return own
}

func place(frame protocol.Frame) string {
	function := cmp.Or(frame.Function, "a function with no name")
	if frame.File == "" {
		return function
	}
	return fmt.Sprintf("%s at %s:%d", function, frame.File, frame.Line)
}
