package tap

import (
	"encoding/binary"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

const (
	// maxText bounds what is copied of a write, and searchWindow what of one is searched.
	maxText      = 4 << 10
	searchWindow = 320
)

// record is the start of what a program copies. The kernel gives the ids in pairs.
type record struct {
	_, LocalPID           uint32
	_, PID                uint32
	UID, GID              uint32
	Command               [16]byte
	Number, First, Second uint32
	_                     uint32
}

const recordSize = int32(unsafe.Sizeof(record{}))

// parts are what both programs refer to. A record is put together in buffer.
type parts struct {
	namespace    unix.Stat_t
	ring, buffer *ebpf.Map
}

// These registers outlast the call of a helper.
const (
	number    = asm.R6
	registers = asm.R7
	out       = asm.R8
	textSize  = asm.R9
)

// These are places on the stack. The arguments are in the order of the kernel's pt_regs.
const (
	pids, first, second, third, key = -8, -16, -24, -32, -40
	text                            = int16(recordSize)
)

// atEntry is for the tracepoint sys_enter, which has the registers and the call's number.
func atEntry(with parts) asm.Instructions {
	var p program
	p.begin(with, unix.SYS_WRITE, unix.SYS_EXIT_GROUP, unix.SYS_TGKILL)
	p.add(asm.LoadMem(asm.R1, asm.RFP, first, asm.Word), asm.LoadMem(asm.R3, asm.RFP, third, asm.DWord),
		asm.JEq.Imm(number, unix.SYS_WRITE, "write"), asm.JEq.Imm(number, unix.SYS_TGKILL, "signal"),
		asm.JNE.Imm(asm.R1, 0, "send"), asm.Ja.Label("done"))
	p.label("signal")
	p.add(asm.JEq.Imm32(asm.R3, int32(unix.SIGABRT), "send"), asm.Ja.Label("done"))

	p.label("write")
	p.add(asm.JLT.Imm(asm.R3, 8, "done"))
	p.readText(8, "start")
	p.ifTextStarts("===", "done")
	for _, start := range []string{"==", "    #", "WARNING:", "SUMMARY:"} {
		p.ifTextStarts(start, "keep")
	}
	// A line of UndefinedBehaviorSanitizer has "runtime error" after a file's name.
	p.add(asm.LoadMem(asm.R1, asm.RFP, first, asm.Word), asm.JNE.Imm(asm.R1, int32(unix.Stderr), "done"))
	p.readText(searchWindow, "window")
	p.add(asm.LoadImm(asm.R2, word("time err"), asm.DWord), asm.Mov.Reg(asm.R3, out), asm.Mov.Imm(asm.R4, searchWindow))
	p.label("search")
	p.add(asm.LoadMem(asm.R1, asm.R3, text, asm.DWord), asm.JEq.Reg(asm.R1, asm.R2, "keep"), asm.Add.Imm(asm.R3, 1),
		asm.Sub.Imm(textSize, 1), asm.JLT.Imm(textSize, 8, "done"),
		// The verifier needs a count that it can follow.
		asm.Sub.Imm(asm.R4, 1), asm.JGE.Imm(asm.R4, 8, "search"), asm.Ja.Label("done"))
	p.label("keep")
	p.readText(maxText, "whole")
	return p.end(with)
}

// atExit is for the tracepoint sys_exit, which has the registers and the result. A call
// that its filter kills never comes to sys_enter, and leaves with its own number as the
// result. So does, now and then, one that went through.
func atExit(with parts) asm.Instructions {
	var p program
	p.begin(with, unix.SYS_CLONE, unix.SYS_IOCTL, unix.SYS_PRCTL, unix.SYS_SOCKET, unix.SYS_SOCKETPAIR)
	p.readRegisters(key, 8, unsafe.Offsetof(unix.PtraceRegs{}.Orig_rax))
	p.add(asm.LoadMem(asm.R1, asm.RFP, key, asm.DWord), asm.JNE.Reg(asm.R1, number, "done"))
	return p.end(with)
}

type program asm.Instructions

func (p *program) add(instructions ...asm.Instruction) { *p = append(*p, instructions...) }

func (p *program) label(name string) { p.add(asm.Mov.Imm(asm.R0, 0).WithSymbol(name)) }

func (p *program) point(to, base asm.Register, offset int32) {
	p.add(asm.Mov.Reg(to, base), asm.Add.Imm(to, offset))
}

// begin goes on only for those numbers, in the container's pid namespace.
func (p *program) begin(with parts, numbers ...int32) {
	p.add(asm.LoadMem(number, asm.R1, 8, asm.DWord))
	for _, wanted := range numbers {
		p.add(asm.JEq.Imm(number, wanted, "wanted"))
	}
	p.add(asm.Ja.Label("done"))
	p.label("wanted")
	p.add(asm.LoadMem(registers, asm.R1, 0, asm.DWord), asm.Mov.Imm(textSize, 0),
		asm.LoadImm(asm.R1, int64(with.namespace.Dev), asm.DWord), asm.LoadImm(asm.R2, int64(with.namespace.Ino), asm.DWord))
	p.point(asm.R3, asm.RFP, pids)
	p.add(asm.Mov.Imm(asm.R4, 8), asm.FnGetNsCurrentPidTgid.Call(), asm.JNE.Imm(asm.R0, 0, "done"))
	p.readRegisters(third, pids-third, unsafe.Offsetof(unix.PtraceRegs{}.Rdx))
	p.point(asm.R2, asm.RFP, key)
	p.add(asm.StoreImm(asm.RFP, key, 0, asm.Word), asm.LoadMapPtr(asm.R1, with.buffer.FD()), asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, "done"), asm.Mov.Reg(out, asm.R0))
}

func (p *program) readRegisters(place, size int32, offset uintptr) {
	p.point(asm.R1, asm.RFP, place)
	p.point(asm.R3, registers, int32(offset))
	p.add(asm.Mov.Imm(asm.R2, size), asm.FnProbeReadKernel.Call())
}

// readText copies at most so much of a write, and leaves the amount in textSize.
func (p *program) readText(most int32, name string) {
	p.add(asm.LoadMem(textSize, asm.RFP, third, asm.DWord), asm.JLE.Imm(textSize, most, name), asm.Mov.Imm(textSize, most))
	p.label(name)
	p.point(asm.R1, out, recordSize)
	p.add(asm.Mov.Reg(asm.R2, textSize), asm.LoadMem(asm.R3, asm.RFP, second, asm.DWord), asm.FnProbeReadUser.Call(), asm.JNE.Imm(asm.R0, 0, "done"))
}

func (p *program) ifTextStarts(start, then string) {
	unused := int32(64 - 8*len(start))
	p.add(asm.LoadMem(asm.R1, out, text, asm.DWord), asm.LSh.Imm(asm.R1, unused),
		asm.LoadImm(asm.R2, word(start)<<unused, asm.DWord), asm.JEq.Reg(asm.R1, asm.R2, then))
}

func word(start string) int64 {
	var bytes [8]byte
	copy(bytes[:], start)
	return int64(binary.LittleEndian.Uint64(bytes[:]))
}

// end completes the record, and sends it with its text.
func (p *program) end(with parts) asm.Instructions {
	var r record
	store := func(offset uintptr, from asm.Register, width asm.Size) {
		p.add(asm.StoreMem(out, int16(offset), from, width))
	}
	p.label("send")
	p.add(asm.LoadMem(asm.R1, asm.RFP, first, asm.Word), asm.LoadMem(asm.R2, asm.RFP, second, asm.Word), asm.LoadMem(asm.R3, asm.RFP, pids, asm.DWord))
	store(unsafe.Offsetof(r.Number), number, asm.Word)
	store(unsafe.Offsetof(r.First), asm.R1, asm.Word)
	store(unsafe.Offsetof(r.Second), asm.R2, asm.Word)
	store(unsafe.Offsetof(r.LocalPID)-4, asm.R3, asm.DWord)
	p.add(asm.FnGetCurrentPidTgid.Call())
	store(unsafe.Offsetof(r.PID)-4, asm.R0, asm.DWord)
	p.add(asm.FnGetCurrentUidGid.Call())
	store(unsafe.Offsetof(r.UID), asm.R0, asm.DWord)
	p.point(asm.R1, out, int32(unsafe.Offsetof(r.Command)))
	p.add(asm.Mov.Imm(asm.R2, int32(len(r.Command))), asm.FnGetCurrentComm.Call())
	p.point(asm.R3, textSize, recordSize)
	p.add(asm.LoadMapPtr(asm.R1, with.ring.FD()), asm.Mov.Reg(asm.R2, out), asm.Mov.Imm(asm.R4, 0), asm.FnRingbufOutput.Call())
	p.label("done")
	p.add(asm.Return())
	return asm.Instructions(*p)
}
