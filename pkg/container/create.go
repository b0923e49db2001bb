package container

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/sys/userns"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/plan"
	"github.com/csbx/csbx/pkg/internal/sandbox"
	"github.com/csbx/csbx/pkg/internal/state"
)

// CreateOptions describe a new container.
type CreateOptions struct {
	// Bundle is the directory that holds config.json.
	Bundle       string
	IO           IO
	NoNewKeyring bool
	// Limits, if there are any, make a run of the container's command.
	Limits Limits
	// ShellStatus, under a profile, lets a command that cannot be run end with
	// 126 or 127, as in a shell. Without it, Create fails.
	ShellStatus bool
	// Checkpoint, if set, is the directory of one from [Container.Checkpoint]. The
	// container is then a clone of the saved one, and goes on from there at Start.
	Checkpoint string
}

// Create makes a container whose first process waits for [Container.Start].
// If it fails, it leaves nothing behind. The caller closes the container.
func (r *Runtime) Create(ctx context.Context, id string, options CreateOptions) (*Container, *Process, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	n := &creation{CreateOptions: options, runtime: r, id: id, cancel: cancel}
	defer n.close()
	for _, step := range []func(context.Context) error{
		n.decide,
		n.claimID,
		n.enterSandbox,
		n.runHooks,
		n.createInGuest,
		n.commit,
	} {
		if err := n.take(ctx, step); err != nil {
			return nil, nil, blame(errors.Join(err, n.undo()))
		}
	}
	return n.container, n.process, nil
}

// creation is what the steps of Create hand on.
type creation struct {
	CreateOptions
	runtime *Runtime
	id      string
	cancel  context.CancelCauseFunc

	placement *sandbox.Placement
	record    state.Container
	process   *Process
	image     *checkpoint.Image

	container *Container
	pending   *sandbox.Pending
	// unwatch keeps the end of Create's context from killing the stand-in.
	unwatch func() bool
	// ignoreEviction keeps a deletion of the container from ending that context.
	ignoreEviction func()
}

// take takes a step, unless the creation has been interrupted.
func (n *creation) take(ctx context.Context, step func(context.Context) error) error {
	evicted := func() bool { return n.container != nil && n.container.entry.Evicted() }
	err := context.Cause(ctx)
	if err == nil && !evicted() {
		if err = step(ctx); err == nil {
			return nil
		}
	}
	if evicted() {
		return state.ErrDeleted
	}
	return err
}

// decide reads the bundle and the configuration, and refuses what cannot work.
// It makes nothing.
func (n *creation) decide(context.Context) (err error) {
	if err := state.CheckID(n.id); err != nil {
		return err
	}
	if err := helper.Check(); err != nil {
		return err
	}
	if os.Geteuid() != 0 || userns.RunningInUserNS() {
		return errors.New("a rootless engine or user cannot start a VM's jail; run as the host's root")
	}
	in, err := n.read()
	if err != nil {
		return err
	}
	if n.placement, err = sandbox.Place(n.runtime.root, n.id, in); err != nil {
		return err
	}
	p := n.placement.Plan
	if n.process, err = newProcess(p.Guest.Process, n.IO); err != nil {
		return err
	}
	n.record = state.Container{
		ID: n.id, Status: specs.StateCreating, Created: time.Now().UTC(), Bundle: in.Dir, Rootfs: p.Root, Annotations: in.Spec.Annotations,
		Hooks:   specs.Hooks{Poststart: p.Hooks.Poststart, Poststop: p.Hooks.Poststop},
		Process: p.Guest.Process, ProcessID: n.process.id,
		Cgroup:    state.Cgroup{Path: p.CgroupsPath, Systemd: n.runtime.options.SystemdCgroup},
		Resources: p.Resources, Ceiling: p.Ceiling, Profile: p.Profile, ReportDir: in.Settings.ReportDir(),
	}
	n.placement.Assign(&n.record)
	n.record.Creator, err = hostproc.Identify(os.Getpid())
	return err
}

func (n *creation) read() (in plan.Input, err error) {
	if in.Settings, err = n.runtime.options.Settings(); err != nil {
		return in, err
	}
	if in.Dir, err = filepath.Abs(n.Bundle); err != nil {
		return in, err
	}
	if in.Spec, err = bundle.Load(in.Dir); err != nil {
		return in, err
	}
	if n.Checkpoint != "" {
		if n.image, err = checkpoint.Open(n.Checkpoint); err != nil {
			return in, err
		}
	}
	in.Limits, in.ShellStatus, in.Checkpoint = n.Limits, n.ShellStatus, n.image
	in.Host, err = plan.LocalHost()
	return in, err
}

func (n *creation) claimID(context.Context) error {
	r := n.runtime
	removed, err := r.root.Sweep()
	if err != nil {
		r.log.Debugf("remove the containers of an earlier boot: %v", err)
	}
	for _, record := range removed {
		if err := runPoststop(&record); err != nil {
			r.log.Debug(err)
		}
	}
	entry, err := r.root.Claim(n.record)
	if errors.Is(err, ErrExist) && r.removeAbandoned(n.id) {
		entry, err = r.root.Claim(n.record)
	}
	if err != nil {
		return err
	}
	n.container, n.ignoreEviction = r.container(entry), entry.OnEviction(n.cancel)
	for _, note := range n.placement.Plan.Notes {
		n.container.member.Note(note)
	}
	return nil
}

func (n *creation) enterSandbox(ctx context.Context) (err error) {
	standIn := n.process.standIn(n.placement.Plan.Verdict, n.record.Profile)
	standIn.Warnings = n.placement.Plan.Warnings
	if n.pending, err = n.container.member.Begin(ctx, n.placement, standIn); err != nil {
		return err
	}
	// Every later wait is on the stand-in, or on something that dies with it.
	n.unwatch = context.AfterFunc(ctx, func() { _ = n.process.cmd.Process.Kill() })
	return nil
}

// runHooks runs while the guest starts.
func (n *creation) runHooks(ctx context.Context) error {
	return runCreateHooks(ctx, n.placement.Plan.Hooks, n.placement.Plan.Root, n.container.entry.OCI(specs.StateCreating))
}

func (n *creation) createInGuest(ctx context.Context) error {
	return n.pending.CreateInGuest(ctx, n.NoNewKeyring)
}

func (n *creation) commit(context.Context) error {
	if err := n.process.announce(); err != nil {
		return err
	}
	entry := n.container.entry
	entry.Status = specs.StateCreated
	if err := entry.Save(); err != nil {
		return err
	}
	if err := n.pending.Commit(); err != nil {
		return err
	}
	entry.Unlock()
	n.runtime.log.Debug("phase: container created")
	return nil
}

// undo removes what the steps so far have made.
func (n *creation) undo() error {
	c := n.container
	if c == nil {
		return nil
	}
	defer c.Close()
	defer n.process.reap()
	n.ignoreEviction()
	return c.destroy()
}

func (n *creation) close() {
	if n.container != nil {
		n.ignoreEviction()
	}
	if n.image != nil {
		n.image.Close()
	}
	if n.pending != nil {
		n.unwatch()
		n.pending.Close()
	}
}

// blame marks every failure as the runtime's own, but for the guest's refusal.
func blame(err error) error {
	if _, ofGuest := errors.AsType[sandbox.GuestError](err); ofGuest {
		return err
	}
	return runtimeFault{err}
}

// runtimeFault is a failure that the user's command had no part in. Docker and Podman
// exit with 126 or 127, which blame the command, for an error that has one of these
// phrases. So it names the errno instead.
type runtimeFault struct{ error }

func (f runtimeFault) Unwrap() error { return f.error }

func (f runtimeFault) Error() string {
	return strings.NewReplacer(
		"no such file or directory", "not found (ENOENT)",
		"executable file not found", "program not found",
		"permission denied", "access is refused (EACCES)",
		"is a directory", "not a regular file (EISDIR)",
		"\n", "; ",
	).Replace(f.error.Error())
}
