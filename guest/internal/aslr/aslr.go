// Package aslr turns address randomisation off for a profile that asks for that.
//
// The setting is the whole kernel's. A personality would be each process's own, but the
// kernel drops it whenever root starts a program.
package aslr

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/csbx/csbx/pkg/protocol"
)

// Setting is a sandbox's. Its first container decides it.
type Setting struct {
	mu             sync.Mutex
	decided, fixed bool
}

// Admit takes a container, whose profile may be nil, and refuses one that differs from
// the first: one of the two would not get what it asked for.
func (s *Setting) Admit(profile *protocol.Confinement) error {
	return s.admit(profile != nil && profile.FixedAddresses, protocol.SysctlDir+"/kernel/randomize_va_space")
}

func (s *Setting) admit(fixed bool, sysctl string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.decided && fixed != s.fixed:
		return errors.New("kernel.aslr is one setting for all containers of a pod, or for one and its sidecars; give them the same profile")
	case !s.decided && fixed:
		if err := os.WriteFile(sysctl, []byte("0"), 0); err != nil {
			return fmt.Errorf("turn address randomisation off: %w", err)
		}
	}
	s.decided, s.fixed = true, fixed
	return nil
}
