package container

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
)

// killPatience is how long a guest has to take a signal, or to obey SIGKILL.
const killPatience = 10 * time.Second

// Kill signals the container's first process, or all of its processes. SIGKILL
// does not depend on the guest, and the container has stopped when it returns.
func (c *Container) Kill(ctx context.Context, signal syscall.Signal, all bool) error {
	if status := c.status(); status == specs.StateStopped || c.record.StandIn.PID == 0 {
		if all {
			return nil
		}
		return ErrNotRunning
	}
	if signal == syscall.SIGKILL {
		return c.stop(ctx, all)
	}
	callCtx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	_, err := call(callCtx, c, protocol.Kill, protocol.KillRequest{Container: c.guestID(), Signal: int(signal), All: all})
	if err != nil && c.endedInGuest(callCtx) {
		return nil
	}
	return err
}

// stop kills the workload in the guest, so that its output and its writes
// still arrive. If the guest does not oblige, it kills the stand-in.
func (c *Container) stop(ctx context.Context, all bool) error {
	if c.record.Status != specs.StateCreating && c.record.StandIn.alive() {
		deadline := time.Now().Add(killPatience)
		ctx, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		if _, err := call(ctx, c, protocol.Kill, protocol.KillRequest{Container: c.guestID(), Signal: int(syscall.SIGKILL), All: all}); err != nil {
			logrus.Debugf("kill %s in its guest: %v", c.record.ID, err)
		}
		c.record.StandIn.awaitExit(time.Until(deadline))
	}
	return c.record.StandIn.kill()
}

// Pause freezes the container's processes. All that they wrote is on the host
// when it returns. The VM itself goes on running.
func (c *Container) Pause(ctx context.Context) error {
	return c.change(func() error {
		if status := c.status(); status != specs.StateRunning {
			return fmt.Errorf("%w: it is %s", ErrNotRunning, status)
		}
		c.record.Status = StatePaused
		_, err := call(ctx, c, protocol.Pause, c.guestID())
		return err
	})
}

// Resume thaws a paused container.
func (c *Container) Resume(ctx context.Context) error {
	return c.change(func() error {
		if status := c.status(); status != StatePaused {
			return fmt.Errorf("container not paused: it is %s", status)
		}
		c.record.Status = specs.StateRunning
		_, err := call(ctx, c, protocol.Resume, c.guestID())
		return err
	})
}

// Update changes the limits that are set in update, and not zero. It refuses
// limits that the VM has no room for.
func (c *Container) Update(ctx context.Context, update specs.LinuxResources) error {
	return c.change(func() error {
		if c.status() == specs.StateStopped {
			return ErrNotRunning
		}
		before, after := c.record.Resources, bundle.Merge(c.record.Resources, update)
		if err := c.checkUpdate(before, after); err != nil {
			return err
		}
		err := c.setLimits(ctx, after)
		if err != nil {
			err = errors.Join(err, c.setLimits(ctx, before))
		}
		return err
	})
}

func (c *Container) checkUpdate(before, after specs.LinuxResources) error {
	if c.record.Ceiling != nil {
		if limit := bundle.Exceeds(after, *c.record.Ceiling); limit != "" {
			return fmt.Errorf("under the profile %s, an update cannot loosen the %s; create the container anew", c.record.Profile, limit)
		}
	}
	vm := c.record.VM
	if vm == nil {
		sandbox, err := c.runtime.findSandbox(c.record.Sandbox)
		if err != nil {
			return err
		}
		vm = sandbox.VM
	}
	// What the container was created with is not this update's fault.
	if err := vm.Size.Check(after); err != nil && fmt.Sprint(err) != fmt.Sprint(vm.Size.Check(before)) {
		return err
	}
	return nil
}

func (c *Container) setLimits(ctx context.Context, limits specs.LinuxResources) error {
	c.record.Resources = limits
	cgroup, resources, err := c.cgroup()
	if err == nil {
		err = cgroup.Set(resources)
	}
	if err != nil {
		return fmt.Errorf("set the host's cgroup: %w", err)
	}
	_, err = call(ctx, c, protocol.Update, protocol.UpdateRequest{Container: c.guestID(), Resources: bundle.GuestResources(limits)})
	return err
}

// Stats reads the container's cgroup in the guest.
func (c *Container) Stats(ctx context.Context) (*cgroups.Stats, error) {
	stats, err := call(ctx, c, protocol.Stats, c.guestID())
	return &stats.Cgroup, err
}

// FollowOOM calls each for every OOM kill since the container's creation, and
// returns when the container has stopped.
func (c *Container) FollowOOM(ctx context.Context, each func()) error {
	return report.Follow(ctx, c.record.ReportDir, c.record.ID, func(event protocol.Event) {
		if event.Kind == protocol.EventOOM {
			each()
		}
	})
}

// ReadProcess parses the process of an exec. An error names the place in name.
func ReadProcess(name string, r io.Reader) (*specs.Process, error) {
	return bundle.Decode[specs.Process](name, r)
}

// ReadResources parses the limits of an update.
func ReadResources(name string, r io.Reader) (*specs.LinuxResources, error) {
	return bundle.Decode[specs.LinuxResources](name, r)
}
