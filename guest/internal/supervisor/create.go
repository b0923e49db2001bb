package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/balloon"
	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/guest/internal/modules"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/guest/internal/overlay"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/guest/internal/run"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	containersDir = "/run/containers"
	launchersDir  = "/launchers"
	// tidyDelay keeps what can wait out of the first container's start, and
	// spares a short job its cost altogether.
	tidyDelay = 2 * time.Second
)

var namespaceFiles = map[specs.LinuxNamespaceType]string{
	specs.NetworkNamespace: "net", specs.IPCNamespace: "ipc", specs.UTSNamespace: "uts",
	specs.PIDNamespace: "pid", specs.UserNamespace: "user", specs.CgroupNamespace: "cgroup",
	specs.TimeNamespace: "time",
}

// Create makes a container, whose first process then waits for Start.
func (s *Supervisor) Create(ctx context.Context, request protocol.CreateRequest) (err error) {
	c := &container{
		sandbox:     s,
		id:          request.Container,
		dir:         filepath.Join(containersDir, string(request.Attachment.Process)),
		confinement: request.Confinement,
		ended:       make(chan struct{}),
	}
	defer func() {
		if err != nil {
			c.release()
		}
	}()
	if err := s.aslr.Admit(c.confinement); err != nil {
		return err
	}
	if s.owner() != nil {
		if err := c.claimID(ctx); err != nil {
			return err
		}
		// Exports that another container mounted may have changed since.
		if err := s.Files.Sync(ctx); err != nil {
			return err
		}
	}
	if err := c.mountAll(&request); err != nil {
		return err
	}
	if err := s.joinNamespaces(request.Spec, request.Joins); err != nil {
		return err
	}
	command := run.Request{Command: commandOf(request.Spec.Process), Limits: request.Limits, Contained: true}
	var server *run.Server
	if c.confinement != nil {
		if server, err = c.confine(request.Spec); err != nil {
			return err
		}
	}
	if command.Limits != (protocol.Limits{}) {
		if command.Gate, err = c.newGate(request.Spec.Process); err != nil {
			return err
		}
		c.onRelease(func() error { command.Gate.Close(); return nil })
	}
	if c.oci, err = oci.New(string(c.id), request.Spec, request.NoNewKeyring); err != nil {
		return err
	}
	c.onRelease(c.oci.Destroy)
	if c.init, err = c.launch(ctx, request.Attachment, oci.Launch{Spec: request.Spec.Process, First: true, Files: command.Gate.Files()}); err != nil {
		return err
	}
	if err := c.prepareRuns(command, &request); err != nil {
		c.init.Abandon()
		return err
	}
	if server != nil {
		go server.Serve(c.runs)
	}

	s.mu.Lock()
	s.containers[c.id] = c
	if s.first == nil {
		s.first = c
		time.AfterFunc(tidyDelay, tidyUp)
	}
	s.mu.Unlock()
	c.relay(c.init)
	go c.supervise()
	return nil
}

// claimID waits for an earlier member of the same id to be wound up. The host frees
// the id as soon as that one's stand-in has been killed.
func (c *container) claimID(ctx context.Context) error {
	claims, id, freed := &c.sandbox.claims, c.id, make(chan struct{})
	for {
		earlier, taken := claims.LoadOrStore(id, freed)
		if !taken {
			c.onRelease(func() error { claims.Delete(id); close(freed); return nil })
			return nil
		}
		select {
		case <-earlier.(chan struct{}):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c *container) mountAll(request *protocol.CreateRequest) (err error) {
	if err := os.MkdirAll(c.dir, 0o755); err != nil {
		return err
	}
	c.onRelease(func() error { return os.RemoveAll(c.dir) })
	if c.mounts, err = c.sandbox.mounts.Mount(request, c.onRelease); err != nil {
		return err
	}
	return c.sandbox.Sockets.Mount(request, c.dir, c.onRelease)
}

// prepareRuns makes run 0 of a container whose first process is there. Limits on
// its command alone, which leave execs out, make that run 1.
func (c *container) prepareRuns(command run.Request, request *protocol.CreateRequest) (err error) {
	// Behind the launcher, libcontainer has not seen the command.
	if c.confinement != nil && !c.confinement.ShellStatus || c.confinement == nil && command.Gate != nil {
		if err := launcher.CheckCommand(c.init.PID, request.Spec.Process); err != nil {
			return err
		}
	}
	if c.network, err = os.Open(proc.Path(c.init.PID, "ns/net")); err != nil {
		return err
	}
	c.onRelease(c.network.Close)
	target := events.Target{Cgroup: c.oci.Cgroup(), InitPID: c.init.PID, Disks: c.mounts.DiskDestinations(), Emit: c.emit}
	if c.confinement != nil {
		target.Overlay, target.Crashes = overlay.ScratchDir, true
	}
	c.runs, err = run.NewGroup(run.Container{Target: target, Confinement: c.confinement, Watcher: c.sandbox.watcher, Record: c.init.StandIn.Record})
	if err != nil {
		return err
	}
	if c.managesCgroups(request.Spec) {
		err = c.runs.Delegate()
	}
	if err == nil && command.Gate != nil {
		c.init.run, err = c.runs.Begin(command)
	}
	if err != nil {
		c.runs.Watch().Close()
	}
	return err
}

// managesCgroups recognises an engine or a systemd that can make cgroups. Any
// process in the container's top one, such as an exec, would keep it from
// giving them limits.
func (c *container) managesCgroups(spec *specs.Spec) bool {
	isWritable := func(m specs.Mount) bool {
		return strings.HasPrefix(m.Type, "cgroup") && !slices.Contains(m.Options, "ro")
	}
	return slices.ContainsFunc(spec.Mounts, isWritable) &&
		(len(c.mounts.Disks) > 0 || slices.Contains([]string{"systemd", "init", "dockerd"}, filepath.Base(commandOf(spec.Process))))
}

func tidyUp() {
	if err := balloon.Attach(); err != nil {
		logrus.Warnf("freed memory will not go back to the host: %v", err)
	}
}

func (s *Supervisor) joinNamespaces(spec *specs.Spec, joins map[specs.LinuxNamespaceType]protocol.ContainerID) error {
	for i, namespace := range spec.Linux.Namespaces {
		id, ok := joins[namespace.Type]
		if !ok {
			continue
		}
		other, err := s.find(id)
		if err != nil {
			return fmt.Errorf("join the %s namespace of %s: %w", namespace.Type, id, err)
		}
		spec.Linux.Namespaces[i].Path = proc.Path(other.init.PID, "ns/"+namespaceFiles[namespace.Type])
	}
	return nil
}

// confine puts the container within the disk's rates and behind the launcher, and
// closes the kernel to modules. It returns the server for /.csbx/run.
func (c *container) confine(spec *specs.Spec) (*run.Server, error) {
	name := filepath.Base(c.dir)
	launcherDir := filepath.Join(launchersDir, name)
	c.onRelease(func() error { return os.RemoveAll(launcherDir) })
	if err := errors.Join(modules.Forbid(), overlay.LimitRates(spec, c.confinement), os.MkdirAll(launcherDir, 0o755)); err != nil {
		return nil, err
	}
	if err := launcher.Prepare(launcher.Path, launcherDir, c.confinement, spec); err != nil {
		return nil, err
	}
	launcher.Wrap(spec.Process, true)
	server, err := run.Listen(launcherDir, filepath.Join(overlay.ScratchDir, name+"-runs"), c.confinement, spec)
	if err == nil {
		c.onRelease(server.Close)
	}
	return server, err
}

// onRelease registers the undoing of a step. Steps are undone in reverse.
func (c *container) onRelease(undo func() error) { c.undo = append(c.undo, undo) }

func (c *container) release() {
	for _, undo := range slices.Backward(c.undo) {
		if err := undo(); err != nil {
			logrus.Warnf("release %s: %v", c.id, err)
		}
	}
}
