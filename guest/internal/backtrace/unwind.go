package backtrace

import (
	"encoding/binary"
	"slices"
	"strings"

	"github.com/go-delve/delve/pkg/dwarf/frame"
	"github.com/go-delve/delve/pkg/dwarf/op"

	"github.com/csbx/csbx/guest/internal/unwind"
)

const wordSize = 8

// position is the state of a thread in one of its frames.
type position struct {
	registers unwind.Registers
	// interrupted says that a signal stopped the frame, and not a call.
	interrupted bool
}

// pc returns an address within the instruction that the frame is at. A return
// address is past it, and after a call to abort may be in the next function.
func (at position) pc() uint64 {
	if at.interrupted {
		return at.registers[unwind.PC]
	}
	return at.registers[unwind.PC] - 1
}

// word returns zero for memory that was not kept, which ends a walk.
func (p *process) word(address uint64) uint64 {
	var word [wordSize]byte
	if _, err := p.memory.ReadAt(word[:], int64(address)); err != nil {
		return 0
	}
	return binary.LittleEndian.Uint64(word[:])
}

// leave returns the position of a frame's caller, if it has one.
func (p *process) leave(at position, m *module) (position, bool) {
	address := at.pc() - m.bias
	entry := m.ruleAt(address)
	if entry == nil {
		return p.guess(at)
	}
	rules, err := entry.EstablishFrame(address)
	if err != nil || rules.Regs[unwind.PC].Rule == frame.RuleUndefined {
		return position{}, false
	}

	var base uint64
	if rules.CFA.Rule == frame.RuleExpression {
		base = p.evaluate(rules.CFA.Expression, at)
	} else {
		base = at.register(rules.CFA.Reg) + uint64(rules.CFA.Offset)
	}
	// An S marks the return from a signal's handler.
	caller := position{registers: at.registers, interrupted: strings.Contains(entry.CIE.Augmentation, "S")}
	caller.registers[unwind.SP] = base
	for i := range caller.registers {
		switch rule := rules.Regs[uint64(i)]; rule.Rule {
		case frame.RuleOffset:
			caller.registers[i] = p.word(base + uint64(rule.Offset))
		case frame.RuleRegister:
			caller.registers[i] = at.register(rule.Reg)
		case frame.RuleExpression:
			caller.registers[i] = p.word(p.evaluate(rule.Expression, at))
		case frame.RuleValExpression:
			caller.registers[i] = p.evaluate(rule.Expression, at)
		}
	}
	return caller, caller.registers[unwind.PC] != 0
}

// guess leaves a frame that has no rule. That is hand-written assembly, which
// has often pushed nothing, or else code that may keep a frame pointer.
func (p *process) guess(at position) (position, bool) {
	if caller, ok := p.leaveLeaf(at); ok && at.interrupted {
		return caller, true
	}
	pointer := at.registers[unwind.FP]
	at.registers[unwind.SP], at.registers[unwind.FP] = pointer+wordSize, p.word(pointer)
	return p.leaveLeaf(at)
}

// leaveLeaf leaves a frame that has only its return address on the stack.
func (p *process) leaveLeaf(at position) (position, bool) {
	caller := position{registers: at.registers}
	caller.registers[unwind.PC] = p.word(at.registers[unwind.SP])
	caller.registers[unwind.SP] += wordSize
	return caller, p.moduleAt(caller.pc()) != nil
}

func (at position) register(number uint64) uint64 {
	if number >= uint64(len(at.registers)) {
		return 0
	}
	return at.registers[number]
}

// evaluate returns zero for an expression that fails.
func (p *process) evaluate(expression []byte, at position) uint64 {
	// The evaluator allocates whatever size this operation names. No rule has a use
	// for it, and a jump can make one of any byte.
	if slices.Contains(expression, byte(op.DW_OP_implicit_value)) {
		return 0
	}
	registers := op.DwarfRegisters{ByteOrder: binary.LittleEndian}
	for i, value := range at.registers {
		registers.AddReg(uint64(i), op.DwarfRegisterFromUint64(value))
	}
	value, _, _ := op.ExecuteStackProgram(registers, expression, wordSize, func(into []byte, address uint64) (int, error) {
		return p.memory.ReadAt(into, int64(address))
	})
	return uint64(value)
}
