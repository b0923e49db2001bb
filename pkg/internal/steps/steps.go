// Package steps runs a list of actions that each need the one before, as the
// system calls that confine a process do.
package steps

import "fmt"

// Step is an action, with its name for an error.
type Step struct {
	action string
	run    func() error
}

// To makes a step, as in To("mount /proc", run).
func To(action string, run func() error) Step { return Step{action, run} }

// InOrder stops at the first step that fails, and names it.
func InOrder(steps ...Step) error {
	for _, s := range steps {
		if err := s.run(); err != nil {
			return fmt.Errorf("%s: %w", s.action, err)
		}
	}
	return nil
}
