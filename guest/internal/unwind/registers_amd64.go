package unwind

// Registers are in the order of their numbers in DWARF.
type Registers [PC + 1]uint64

// The registers that have a part in unwinding.
const (
	FP = 6
	SP = 7
	PC = 16
)
