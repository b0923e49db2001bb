package main

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/opencontainers/cgroups/fscommon"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/guest/internal/run"
	"github.com/csbx/csbx/pkg/protocol"
)

// openDoor lets /.csbx/run ask for runs.
func (c *container) openDoor(launcherDir string, spec *specs.Spec) (err error) {
	scratch := filepath.Join(scratchDir, filepath.Base(c.dir)+"-runs")
	if c.door, err = run.OpenDoor(launcherDir, scratch, c.confinement, spec); err == nil {
		c.onRelease(c.door.Close)
	}
	return err
}

func (c *container) newRuns() *run.Group {
	return run.NewGroup(run.Container{
		Cgroup: c.oci.Cgroup(), InitPID: c.init.PID, Confinement: c.confinement, Watcher: c.sandbox.watcher, Record: c.init.standIn.record,
	})
}

// emit sends an event to the container's report.
func (c *container) emit(event protocol.Event) {
	c.init.standIn.emit(c.runs.Claim(event))
	// A CI job's steps are execs, and nothing says which of them has suffered.
	if event.Ceiling > 0 || event.Kind == protocol.EventDiskFull && c.confinement == nil {
		for found := range c.execStandIns.Range {
			if s, ok := found.(*standIn); ok {
				s.emit(event)
			}
		}
	}
}

// serveRuns makes a run of the container's command, if that has limits, and
// takes requests for others.
func (c *container) serveRuns(command string, spec *specs.Spec, limits protocol.Limits) (err error) {
	c.runs.Watch = c.watch
	if c.managesCgroups(spec) {
		if err := c.runs.Delegate(); err != nil {
			return err
		}
	}
	if limits != (protocol.Limits{}) {
		c.init.run, err = c.runs.Begin(run.Request{Command: command, Limits: limits, Contained: true, Caller: c.init.PID})
		if err != nil {
			return err
		}
		if err := c.init.run.Admit(); err != nil {
			c.init.run.Abandon()
			return err
		}
	}
	if c.door != nil {
		go c.door.Serve(c.runs)
	}
	return nil
}

// managesCgroups recognises an engine or a systemd that can make cgroups. Any
// process in the container's top one, such as an exec, would keep it from
// giving them limits.
func (c *container) managesCgroups(spec *specs.Spec) bool {
	isWritable := func(m specs.Mount) bool {
		return strings.HasPrefix(m.Type, "cgroup") && !slices.Contains(m.Options, "ro")
	}
	return slices.ContainsFunc(spec.Mounts, isWritable) &&
		(len(c.disks) > 0 || slices.Contains([]string{"systemd", "init", "dockerd"}, filepath.Base(commandOf(spec.Process))))
}

// commandOf names the program of a process that has not been wrapped yet.
func commandOf(process *specs.Process) string {
	if process == nil || len(process.Args) == 0 {
		return ""
	}
	return process.Args[0]
}

// beginExec returns the run of an exec, or nil for one that only starts
// /.csbx/run, which asks for its own.
func (c *container) beginExec(command string, request protocol.ExecRequest) (*run.Run, error) {
	wanted := run.Request{Command: command, Exec: true}
	switch {
	case request.Limits != nil:
		wanted.Limits, wanted.Contained = *request.Limits, *request.Limits != protocol.Limits{}
	case c.confinement != nil && command == launcher.Run:
		return nil, nil
	default:
		wanted.Bare = c.confinement == nil || request.Cgroup != ""
	}
	return c.runs.Begin(wanted)
}

// conclude returns the result of an ended process's run, or nil if it is none.
func (c *container) conclude(p *process) (protocol.Exit, *protocol.RunResult) {
	exit := p.ending()
	if p.run == nil {
		return protocol.Exit{Status: c.flushedStatus(p, exit.Status)}, nil
	}
	p.run.End(exit)
	if p.run.Limits.Output > 0 {
		p.copying.Wait()
	}
	result, _ := p.run.Conclude(c.flushedStatus(p, exit.Status))
	return protocol.Exit{Status: result.Exit.Status}, &result
}

// ending is how a process that has been waited for ended, and what it used.
func (p *process) ending() protocol.Exit {
	status, _ := p.State.Sys().(syscall.WaitStatus)
	exit := run.ExitOf(unix.WaitStatus(status))
	exit.CPUTime = p.State.UserTime() + p.State.SystemTime()
	if usage, ok := p.State.SysUsage().(*syscall.Rusage); ok {
		exit.PeakMemory = uint64(usage.Maxrss) << 10
	}
	return exit
}

// usage returns the container's figures so far. One that is missing is zero.
// The caller holds mu.
func (c *container) usage() (usage protocol.Exit) {
	if !c.started.IsZero() {
		usage.CPUTime, usage.WallTime = max(0, c.cpuTime()-c.setUpCPU), time.Since(c.started)
	}
	usage.PeakMemory, _ = fscommon.GetCgroupParamUint(c.oci.Cgroup(), "memory.peak")
	return usage
}

func (s *sandbox) usage(_ context.Context, id protocol.ContainerID) (protocol.Exit, error) {
	c, err := s.find(id)
	if err != nil {
		return protocol.Exit{}, err
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.usage(), nil
}
