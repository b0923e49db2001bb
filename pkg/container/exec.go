package container

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/protocol"
)

// Limits bound all processes of a run together, and can only narrow the
// container's. Zero is no limit of its own.
type Limits = protocol.Limits

// ExecOptions describe a further process in a container.
type ExecOptions struct {
	Process *specs.Process
	IO      IO
	// Cgroup is a child of the container's cgroup in the guest to run in.
	Cgroup string
	// IgnorePaused waits for a paused container, instead of refusing it.
	IgnorePaused bool
	// Limits, if there are any, also end the process's children with it, and a
	// process in the foreground with its caller.
	Limits Limits
	// Report, if set, is given the result as JSON before the process ends.
	Report *os.File
}

// isRun tells whether the exec needs a cgroup of its own.
func (o ExecOptions) isRun() bool { return o.Limits != Limits{} || o.Report != nil }

// endsWithCaller tells whether the exec is a limited run that someone waits for.
func (o ExecOptions) endsWithCaller() bool {
	return o.IO.Foreground && (o.Limits != Limits{} || o.Process.Args[0] == protocol.ConfinementDir+"/run")
}

func (c *Container) checkRun(options ExecOptions) error {
	switch {
	case !options.isRun():
		return nil
	case options.Cgroup != "":
		return errors.New("an exec with limits or a report has a cgroup of its own; leave --cgroup out")
	}
	return options.Limits.Check()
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
	if err := c.checkRun(options); err != nil {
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
	standIn := process.standIn(c.entry.Profile != "" || options.Limits != Limits{}, c.entry.Profile)
	standIn.Files.Report, standIn.EndsWithCaller = options.Report, options.endsWithCaller()
	var limits *Limits
	if options.isRun() {
		limits = &options.Limits
	}
	started, err := c.member.Exec(ctx, standIn, options.Process, options.Cgroup, limits)
	if err != nil {
		return blame(err)
	}
	if standIn.EndsWithCaller {
		process.lifeline = started
	} else {
		defer started.Close()
	}
	if err = process.announce(); err == nil {
		started.Commit()
	}
	return err
}

// ReadProcess parses the process of an exec. An error names the place in name.
func ReadProcess(name string, r io.Reader) (*specs.Process, error) {
	return bundle.Decode[specs.Process](name, r)
}
