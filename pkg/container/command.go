package container

import "github.com/csbx/csbx/pkg/internal/hostbundle"

// Command is a command to run on the host's toolchain and the current directory.
type Command = hostbundle.Command

// CommandBundle is a bundle made by [Runtime.EnterCommandBundle].
type CommandBundle = hostbundle.Bundle

// EnterCommandBundle makes a bundle that only the calling thread can see, and
// locks the goroutine to that thread. The caller goes on to exec the runtime,
// with [Options.HostEgress] if the command is to reach what its list allows.
func (r *Runtime) EnterCommandBundle(command Command) (*CommandBundle, error) {
	s, err := r.options.Settings()
	if err != nil {
		return nil, err
	}
	return hostbundle.Enter(command, s)
}
