package container

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/sandbox"
	"github.com/csbx/csbx/pkg/protocol"
)

// ExecOptions describe a further process in a container.
type ExecOptions struct {
	Process *specs.Process
	IO      IO
	// Cgroup is a child of the container's cgroup in the guest to run in.
	Cgroup string
	// IgnorePaused waits for a paused container, instead of refusing it.
	IgnorePaused bool
}

// Exec starts a process in the container.
func (c *Container) Exec(ctx context.Context, options ExecOptions) (*Process, error) {
	switch status := c.entry.CurrentStatus(); {
	case status == specs.StateStopped || status == specs.StateCreating:
		return nil, fmt.Errorf("cannot exec in a %s container", status)
	case status == StatePaused && !options.IgnorePaused:
		return nil, errors.New("cannot exec in a paused container (use --ignore-paused to override)")
	}
	if err := bundle.CheckProcess(options.Process); err != nil {
		return nil, err
	}
	process, err := newProcess(options.Process, options.IO)
	if err != nil {
		return nil, err
	}
	// Creation has logged that the default labels are left out.
	if _, err := bundle.StripLabels(options.Process); err != nil {
		return nil, err
	}
	if err := c.exec(ctx, process, options); err != nil {
		process.reap()
		return nil, err
	}
	return process, nil
}

func (c *Container) exec(ctx context.Context, process *Process, options ExecOptions) error {
	if !helperReady.Load() {
		return errNoHelper
	}
	if err := c.sandbox.AddStandIn(ctx, process.standIn(c.entry.Verdict)); err != nil {
		return runtimeFault{err}
	}
	request := protocol.ExecRequest{Container: c.sandbox.ID(), Attachment: process.attachment(c.sandbox), Process: options.Process, Cgroup: options.Cgroup}
	warnings, err := sandbox.Call(ctx, c.sandbox, protocol.ExecWithWarnings, request)
	if err != nil {
		return err
	}
	c.runtime.log.FromGuest(warnings)
	return process.announce()
}

// ReadProcess parses the process of an exec. An error names the place in name.
func ReadProcess(name string, r io.Reader) (*specs.Process, error) {
	return bundle.Decode[specs.Process](name, r)
}
