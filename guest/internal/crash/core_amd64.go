package crash

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/unwind"
)

const (
	noteSignal  = 0x53494749 // NT_SIGINFO
	maxNoteSize = 1 << 10
	// maxHeaders is room for a program header for each mapping.
	maxHeaders = 4 << 20
)

// notes is what a core says of the thread that failed.
type notes struct {
	status  threadStatus
	process processInfo
	signal  signalInfo
}

// threadStatus is the kernel's elf_prstatus.
type threadStatus struct {
	_         [112]byte
	Registers unix.PtraceRegs
}

// processInfo is the start of elf_prpsinfo.
type processInfo struct {
	_   [24]byte
	PID uint32
}

// signalInfo is the start of siginfo_t.
type signalInfo struct {
	_, _, Code, _ int32
	// Value is the address of a fault, or in its low half the pid of a sender.
	Value uint64
}

// readNotes reads no more of a core than its first three notes.
func readNotes(core io.Reader) (n notes, err error) {
	var start struct {
		elf.Header64
		First elf.Prog64
	}
	if err := binary.Read(core, binary.LittleEndian, &start); err != nil {
		return n, err
	}
	read := uint64(binary.Size(start))
	if elf.Class(start.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 || elf.ProgType(start.First.Type) != elf.PT_NOTE || start.First.Off-read > maxHeaders {
		return n, errors.New("the core is not that of a 64-bit program")
	}
	if _, err := io.CopyN(io.Discard, core, int64(start.First.Off-read)); err != nil {
		return n, err
	}
	for _, want := range []struct {
		kind elf.NType
		into any
	}{{elf.NT_PRSTATUS, &n.status}, {elf.NT_PRPSINFO, &n.process}, {noteSignal, &n.signal}} {
		var header struct {
			NameSize, Size, Kind uint32
			Name                 [8]byte
		}
		if err := binary.Read(core, binary.LittleEndian, &header); err != nil {
			return n, err
		}
		if elf.NType(header.Kind) != want.kind || header.Size > maxNoteSize {
			return n, errors.New("the core's notes are not in the kernel's order")
		}
		body := make([]byte, (header.Size+3)&^3)
		if _, err := io.ReadFull(core, body); err != nil {
			return n, err
		}
		if _, err := binary.Decode(body, binary.LittleEndian, want.into); err != nil {
			return n, err
		}
	}
	return n, nil
}

func (n notes) registers() unwind.Registers {
	r := n.status.Registers
	return unwind.Registers{r.Rax, r.Rdx, r.Rcx, r.Rbx, r.Rsi, r.Rdi, r.Rbp, r.Rsp, r.R8, r.R9, r.R10, r.R11, r.R12, r.R13, r.R14, r.R15, r.Rip}
}

// arguments returns the first two of a denied call, as ints.
func (n notes) arguments() (first, second uint32) {
	return uint32(n.status.Registers.Rdi), uint32(n.status.Registers.Rsi)
}
