// Package unwind is what the agent and the unwinder agree on. It is apart
// from both so that neither has to link the other.
package unwind

const (
	// Program is the unwinder, in the guest's own root.
	Program = "/bin/unwinder"
	// Socket is where the agent takes the pipe of each core.
	Socket = "/run/cores"
)

// The unwinder's subcommands.
const (
	// HandOver passes stdin and the other arguments on to [Socket].
	HandOver = "hand-over"
	// Explain reads a [Process] from stdin, and writes a [Trace] to stdout.
	Explain = "explain"
	// Locate does the same for a [Printed].
	Locate = "locate"
	// Copy copies stdin to stdout.
	Copy = "copy"
)

// The descriptors that come with a [Process].
const (
	// MemoryFD has the parts of the process's memory that were kept, each at
	// the offset that was its address.
	MemoryFD = 3
	// FirstModuleFD is the file of the first module. The others follow.
	FirstModuleFD = 4
)

// Process is what is left of one that has crashed.
type Process struct {
	Registers Registers
	Modules   []Module
}

// Module is a mapping of code.
type Module struct {
	// Path is the container's name for the file, or [VDSO].
	Path               string
	Start, End, Offset uint64
}

// VDSO is the path of the kernel's own module, whose file is the memory.
const VDSO = "[vdso]"

// Printed is a stack that a sanitizer or valgrind has printed.
type Printed struct {
	Stack []PrintedFrame
	// Modules are those whose files come with it, from [FirstPrintedFD] on.
	Modules []string
}

// FirstPrintedFD is the first descriptor after stdio.
const FirstPrintedFD = 3

// PrintedFrame has what the tool knew. Without a symbolizer, that is only a module and
// an offset in it.
type PrintedFrame struct {
	Frame
	Module string
	Offset uint64
}

// Trace is the unwinder's account of a [Process] or a [Printed].
type Trace struct {
	Frames []Frame
	// Call is the library function that the program's innermost frame called.
	Call string
	// Sanitized says that the program has a sanitizer with shadow memory.
	Sanitized bool
}

// Frame is protocol.Frame, which the unwinder cannot afford to import.
type Frame struct {
	Function string
	File     string
	Line     int
	Library  string
}
