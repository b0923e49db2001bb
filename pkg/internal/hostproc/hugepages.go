package hostproc

import (
	"sync"

	"golang.org/x/sys/unix"
)

var hugePageSetting sync.Mutex

// WithHugePages calls start, whose children may or may not have transparent huge
// pages. With them, each helper would have 2 MiB for a few variables before its
// first line runs. A child can only inherit the setting, from the whole process.
func WithHugePages(allowed bool, start func() error) error {
	hugePageSetting.Lock()
	defer hugePageSetting.Unlock()
	// The answer has the setting in its lowest bit, and its options above that.
	// A kernel that refuses any of this costs only memory.
	before, _ := unix.PrctlRetInt(unix.PR_GET_THP_DISABLE, 0, 0, 0, 0)
	disable := uintptr(1)
	if allowed {
		disable = 0
	}
	if unix.Prctl(unix.PR_SET_THP_DISABLE, disable, 0, 0, 0) == nil {
		defer func() { _ = unix.Prctl(unix.PR_SET_THP_DISABLE, uintptr(before&1), uintptr(before&^1), 0, 0) }()
	}
	return start()
}
