package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// CreateOptions describe a new container.
type CreateOptions struct {
	// Bundle is the folder that holds config.json.
	Bundle       string
	IO           IO
	NoNewKeyring bool
}

// Create makes a container whose first process waits for [Container.Start].
// If it fails, it leaves nothing behind. The caller closes the container.
func (r *Runtime) Create(ctx context.Context, id string, options CreateOptions) (*Container, *Process, error) {
	c, process, err := r.create(ctx, id, options)
	if _, ofGuest := errors.AsType[guestError](err); err != nil && !ofGuest {
		err = runtimeFault{err}
	}
	return c, process, err
}

// guestError is the guest's reason for not running a process, in runc's words.
type guestError struct{ error }

func (e guestError) Unwrap() error { return e.error }

// runtimeFault is any other failure. Engines pick their exit code from an
// error's text, and these phrases would blame the user's command for it.
type runtimeFault struct{ error }

func (f runtimeFault) Unwrap() error { return f.error }

func (f runtimeFault) Error() string {
	return strings.NewReplacer(
		"no such file or directory", "it is missing",
		"executable file not found", "program not found",
		"permission denied", "access is refused",
		"is a directory", "it is a folder",
		"\n", "; ",
	).Replace(f.error.Error())
}

func (r *Runtime) create(ctx context.Context, id string, options CreateOptions) (_ *Container, _ *Process, err error) {
	if err := checkID(id); err != nil {
		return nil, nil, err
	}
	if os.Geteuid() != 0 || inUserNamespace() {
		return nil, nil, errors.New("a rootless engine or user cannot start a VM's jail; run as the host's root")
	}
	n, err := r.decide(id, options.Bundle)
	if err != nil {
		return nil, nil, err
	}
	if err := options.IO.check(n.record.Process); err != nil {
		return nil, nil, err
	}
	c, err := r.claim(id)
	if err != nil {
		return nil, nil, err
	}
	c.record = n.record
	unlock, err := c.lock()
	if err != nil {
		c.Close()
		return nil, nil, err
	}
	process, err := c.build(ctx, n, options)
	if err != nil {
		err = errors.Join(err, c.destroy(), report.Discard(c.record.ReportDir, id))
		process.reap()
		c.Close()
		return nil, nil, err
	}
	unlock()
	return c, process, nil
}

func inUserNamespace() bool {
	mapping, err := os.ReadFile("/proc/self/uid_map")
	return err == nil && strings.Join(strings.Fields(string(mapping)), " ") != "0 0 4294967295"
}

// claim makes the state folder, which is what reserves an id.
func (r *Runtime) claim(id string) (*Container, error) {
	if err := os.MkdirAll(r.options.Root, 0o700); err != nil {
		return nil, err
	}
	r.collectAfterReboot()
	err := os.Mkdir(filepath.Join(r.options.Root, id), 0o700)
	if errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("%w: %s; delete it, or choose another", ErrExist, id)
	}
	if err != nil {
		return nil, err
	}
	return r.open(id)
}

// build makes the container. Each thing is in the saved state before it is
// made, so that destroy can undo a build that was cut off at any point.
func (c *Container) build(ctx context.Context, n *creation, options CreateOptions) (*Process, error) {
	for _, note := range n.plan.Notes {
		c.note(note)
	}
	cgroup, _, err := c.cgroup()
	if err != nil {
		return nil, err
	}
	c.record.Cgroup.Dirs = cgroup.GetPaths()
	c.record.Hooks = specs.Hooks{Poststart: n.plan.Hooks.Poststart, Poststop: n.plan.Hooks.Poststop}
	journal, err := report.Create(c.record.ReportDir, c.record.ID, c.record.Profile)
	if err != nil {
		return nil, err
	}
	defer journal.Close()

	process := &Process{id: c.record.ProcessID, terminal: c.record.Process.Terminal}
	var pending *monitor.Pending
	if c.record.VM != nil {
		if pending, err = c.startMonitor(process, options.IO, journal); err == nil {
			defer pending.Close()
		}
	} else {
		err = c.startStandIn(ctx, process, options.IO, journal)
	}
	if err != nil {
		return process, err
	}
	if err := c.adopt(process); err != nil {
		return process, err
	}
	// Every wait below is on the stand-in, or on something that dies with it.
	defer context.AfterFunc(ctx, func() { _ = process.cmd.Process.Kill() })()
	if pending != nil {
		if err := c.configureMonitor(pending, n); err != nil {
			return process, err
		}
	}
	// The hooks run while the guest starts.
	if err := c.runCreateHooks(n.plan.Hooks); err != nil {
		return process, err
	}
	if pending != nil {
		if err := pending.AwaitGuest(); err != nil {
			return process, cmp.Or(context.Cause(ctx), err)
		}
	}
	if err := c.createInGuest(ctx, n, process, options.NoNewKeyring); err != nil {
		return process, c.explain(ctx, err)
	}
	if err := process.announce(options.IO); err != nil {
		return process, err
	}
	c.record.Status = specs.StateCreated
	if err := c.save(stateFile); err != nil {
		return process, err
	}
	if pending != nil {
		pending.Commit()
	}
	logrus.Debug("phase: container created")
	return process, nil
}

// explain gives the stand-in's reason for a sandbox that could not be reached.
// The report that holds it is discarded with a container that was not created.
func (c *Container) explain(ctx context.Context, err error) error {
	if unreachable := errors.Is(err, ErrNotRunning) || errors.Is(err, protocol.ErrNoAnswer); !unreachable || !c.endedInGuest(ctx) {
		return err
	}
	if ended, err := report.Read(c.record.ReportDir, c.record.ID); err == nil && ended.Outcome == report.Lost {
		return errors.New(ended.Verdict)
	}
	return errors.New("the container's process on the host died; see the host's kernel log for an OOM kill")
}

// adopt records the first stand-in, and puts it in the container's cgroup.
func (c *Container) adopt(process *Process) (err error) {
	pid := process.cmd.Process.Pid
	if c.record.StandIn, err = hostproc.Identify(pid); err != nil {
		return err
	}
	if c.record.VM != nil {
		c.record.User = userFor(pid)
	}
	if err := c.save(spareFile, stateFile); err != nil {
		return err
	}
	return c.enterCgroup(pid)
}

// note logs what was left out of a spec. Without a log file that would be the
// container's own stderr, so it goes among the container's state instead.
func (c *Container) note(text string) {
	if c.runtime.options.Log != nil {
		logrus.Warn(text)
	} else if log, err := c.openLog(); err == nil {
		defer log.Close()
		logger := logrus.New()
		logger.SetOutput(log)
		logger.Warn(text)
	}
}

// createInGuest exports the container's files, and has the agent prepare it.
func (c *Container) createInGuest(ctx context.Context, n *creation, process *Process, noNewKeyring bool) error {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	files, err := c.dialFileServer(ctx)
	if err != nil {
		return err
	}
	defer files.Close()
	request := protocol.CreateRequest{
		Container: protocol.ContainerID(c.record.ID), Attachment: process.attachment(), Spec: n.plan.Guest,
		Binds: map[int]fileshare.Mount{}, SharedMemory: n.plan.SharedMemory, Joins: n.joins,
		NoNewKeyring: noNewKeyring, Confinement: n.confinement,
	}
	owner, confined := string(c.record.ProcessID), n.policy.profile != nil
	var budget *fileserver.Budget
	if confined {
		budget = &fileserver.Budget{Bytes: n.policy.profile.Disk.Bytes, BytesPerSecond: n.policy.profile.Disk.BytesPerSecond}
	}
	root := fileserver.Export{Owner: owner, Source: n.plan.Root, Root: true, Recursive: true, ReadOnly: confined}
	if request.Root, err = files.Add(ctx, root); err != nil {
		return fmt.Errorf("share the root %s: %w", root.Source, err)
	}
	for i, share := range n.plan.Shares {
		export := fileserver.Export{Owner: owner, Source: share.Source, Recursive: share.Recursive, ReadOnly: share.ReadOnly, Budget: budget}
		if request.Binds[i], err = files.Add(ctx, export); err != nil {
			return fmt.Errorf("share %s: %w", share.Source, err)
		}
	}
	logrus.Debug("phase: files exported")
	if _, err := call(ctx, c, protocol.Create, request); err != nil {
		return guestError{err}
	}
	if n.plan.Guest.Root.Readonly && !confined {
		// Only now, since the guest had to make mount points in it.
		return files.Seal(ctx, request.Root.ID)
	}
	return nil
}
