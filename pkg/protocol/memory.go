package protocol

// ProvideMemory tells the guest what its containers need, before one is created and
// when a limit changes. It returns when they have [Memory.Least], as far as the VM does.
const ProvideMemory Method[Memory, Empty] = "ProvideMemory"

// Memory is for all containers of a sandbox together, in bytes.
type Memory struct {
	// Least is the sum of their limits.
	Least int64 `json:"least"`
	// Most is what they get as they come to need it. It is zero if each has a limit.
	Most int64 `json:"most,omitempty"`
}
