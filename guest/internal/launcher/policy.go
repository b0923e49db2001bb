package launcher

import "golang.org/x/sys/unix"

// The launcher's names in a container. Each has a policy file beside it, of
// the same name with [Suffix].
const (
	// Init starts a container's command as its child, which it binds as Exec does.
	Init = "/.csbx/init"
	// Exec binds itself to the profile and becomes the command.
	Exec = "/.csbx/exec"
	// Run steps down from the profile to c-run and becomes the command.
	Run = "/.csbx/run"
	// Sanitize has only a policy file, which Run takes for --sanitize.
	Sanitize = "/.csbx/sanitize"
	// Suffix turns one of those into the name of its policy file.
	Suffix = ".policy"
)

// Shield is a capability that root has while it is the launcher, and never
// afterwards. The kernel keeps a process out of the memory of one that has a
// capability which it lacks, so a running workload cannot rewrite an exec
// before its filter is loaded. What the capability permits is of no account.
const (
	Shield     = unix.CAP_BLOCK_SUSPEND
	ShieldName = "CAP_BLOCK_SUSPEND"
)

// In a filter, these values stand for the ids of the process that loads it.
const (
	OwnUser  = 0xfffffffd
	OwnGroup = 0xfffffffc
)

// policyHeader is the start of a policy file. The filter's instructions follow it.
type policyHeader struct {
	// Rlimits has a ceiling for every resource, infinite where none is wanted.
	Rlimits [16]unix.Rlimit
	// MayTrace and MayFork say what the filter allows.
	MayTrace, MayFork bool
	_                 [6]byte
	// Length counts the instructions.
	Length uint64
}
