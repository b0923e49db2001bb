package protocol

// The calls that add memory to a running VM. Every VM that has memory to spare knows them.
const (
	// ExpectMemory starts the guest's driver, so that the VMM can make its offer.
	ExpectMemory Method[Empty, Empty] = "ExpectMemory"
	// AwaitMemory returns when the guest has taken this many MiB since it
	// booted, and its containers may use them.
	AwaitMemory Method[int64, Empty] = "AwaitMemory"
)

// MemoryStepMiB divides all amounts that are added. It is one block of the guest's kernel.
const MemoryStepMiB = 128
