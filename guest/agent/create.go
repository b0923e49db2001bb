package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/balloon"
	"github.com/csbx/csbx/guest/internal/events"
	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/guest/internal/modules"
	"github.com/csbx/csbx/guest/internal/oci"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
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

func (s *sandbox) create(ctx context.Context, request protocol.CreateRequest) (err error) {
	c := &container{
		sandbox:      s,
		id:           request.Container,
		dir:          filepath.Join(containersDir, string(request.Attachment.Process)),
		confinement:  request.Confinement,
		destinations: map[fileshare.ExportID]string{},
		ended:        make(chan struct{}),
	}
	defer func() {
		if err != nil {
			c.release()
		}
	}()
	select {
	case <-s.shareAttached:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := c.mountAll(ctx, &request); err != nil {
		return err
	}
	if err := s.joinNamespaces(request.Spec, request.Joins); err != nil {
		return err
	}
	command := commandOf(request.Spec.Process)
	if c.confinement != nil {
		if err := c.confine(request.Spec); err != nil {
			return err
		}
	}
	if c.oci, err = oci.New(string(c.id), request.Spec, request.NoNewKeyring); err != nil {
		return err
	}
	c.onRelease(c.oci.Destroy)
	if c.init, err = c.launch(ctx, request.Attachment, oci.Launch{Spec: request.Spec.Process, First: true}); err != nil {
		return err
	}
	if c.confinement != nil && !c.confinement.ShellStatus {
		err = launcher.CheckCommand(c.init.PID, request.Spec.Process)
	}
	if err == nil {
		c.network, err = os.Open(fmt.Sprintf("/proc/%d/ns/net", c.init.PID))
		c.onRelease(func() error { closeAll(c.network); return nil })
	}
	if err == nil {
		c.runs = c.newRuns()
		c.watch, err = s.watcher.Add(events.Target{
			Cgroup: c.oci.Cgroup(), InitPID: c.init.PID, Overlay: c.overlay, Emit: c.emit,
			Crashes: c.confinement != nil, Disks: c.diskDestinations(),
		})
	}
	if err == nil {
		if err = c.serveRuns(command, request.Spec, request.Limits); err != nil {
			c.watch.Close()
		}
	}
	if err != nil {
		c.init.Signal(unix.SIGKILL)
		c.init.wait()
		c.init.closeFiles()
		return err
	}

	s.mu.Lock()
	s.containers[c.id] = c
	if s.first == nil {
		s.first = c
		time.AfterFunc(tidyDelay, tidyUp)
	}
	s.mu.Unlock()
	c.init.relay()
	go c.supervise()
	return nil
}

func tidyUp() {
	if err := balloon.Attach(); err != nil {
		logrus.Warnf("freed memory will not go back to the host: %v", err)
	}
}

func (s *sandbox) joinNamespaces(spec *specs.Spec, joins map[specs.LinuxNamespaceType]protocol.ContainerID) error {
	for i, namespace := range spec.Linux.Namespaces {
		id, ok := joins[namespace.Type]
		if !ok {
			continue
		}
		other, err := s.find(id)
		if err != nil {
			return fmt.Errorf("join the %s namespace of %s: %w", namespace.Type, id, err)
		}
		spec.Linux.Namespaces[i].Path = fmt.Sprintf("/proc/%d/ns/%s", other.init.PID, namespaceFiles[namespace.Type])
	}
	return nil
}

// confine puts the container within the disk's rates and behind the launcher,
// and closes the kernel to modules.
func (c *container) confine(spec *specs.Spec) error {
	if err := errors.Join(modules.Forbid(), limitDiskRates(spec, c.confinement)); err != nil {
		return err
	}
	launcherDir := filepath.Join(launchersDir, filepath.Base(c.dir))
	if err := os.MkdirAll(launcherDir, 0o755); err != nil {
		return err
	}
	c.onRelease(func() error { return os.RemoveAll(launcherDir) })
	if err := launcher.Prepare(launcher.Path, launcherDir, c.confinement, spec); err != nil {
		return err
	}
	launcher.Wrap(spec.Process, true)
	return c.openDoor(launcherDir, spec)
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
