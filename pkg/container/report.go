package container

import (
	"context"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// Report says how a container ended, and which guards it met.
type Report = report.Report

// Report returns the report of a container, also after its deletion. With no
// [Options.Root] it also finds one of an engine's, if only one root has that id.
func (r *Runtime) Report(id string) (*Report, error) {
	if err := state.CheckID(id); err != nil {
		return nil, err
	}
	s, err := r.options.Settings()
	if err != nil {
		return nil, err
	}
	key := report.Key{Dir: s.ReportDir(), Root: string(r.root), ID: id}
	if r.options.Root == "" && !r.has(id) {
		if key, err = key.InAnyRoot(); err != nil {
			return nil, err
		}
	}
	read, err := report.Read(key)
	if err == nil && read.Outcome == report.Running {
		if err := r.addUsage(read, state.Root(key.Root)); err != nil {
			r.log.Debugf("the report has no figures yet: %v", err)
		}
	}
	return read, err
}

// has tells whether id names a container for this runtime's other methods.
func (r *Runtime) has(id string) bool {
	entry, err := r.root.Load(id)
	if err == nil {
		entry.Close()
	}
	return err == nil
}

// addUsage asks a running container what it has used so far.
func (r *Runtime) addUsage(to *Report, root state.Root) error {
	const patience = 10 * time.Second
	entry, err := root.Load(to.ID)
	if err != nil {
		return err
	}
	c := r.container(entry)
	defer c.Close()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return c.member.AddUsage(ctx, to)
}

// FollowOOM calls each for every OOM kill since the container's creation, and
// returns when the container has stopped.
func (c *Container) FollowOOM(ctx context.Context, each func()) error {
	// Until the container is created, the report of that id is an earlier one's.
	if c.entry.Status == specs.StateCreating {
		if err := c.entry.Locked(ctx, func() error { return nil }); err != nil || c.entry.Status == specs.StateCreating {
			return err
		}
	}
	kills := 0
	return report.Follow(ctx, c.member.ReportKey(), func(event protocol.Event) {
		if event.Kind != protocol.EventOOM {
			return
		}
		each()
		if kills++; kills == report.MaxEventsPerKind {
			logrus.Warnf("container %s has had %d OOM kills, and further ones are not reported", c.entry.ID, kills)
		}
	})
}
