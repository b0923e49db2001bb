package container

import (
	"cmp"
	"context"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/sandbox"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// Report says how a container ended, and which guards it met.
type Report = report.Report

// Report returns the report of a container, also after its deletion.
func (r *Runtime) Report(id string) (*Report, error) {
	if err := state.CheckID(id); err != nil {
		return nil, err
	}
	s, err := r.options.Settings()
	if err != nil {
		return nil, err
	}
	read, err := report.Read(s.ReportDir(), id)
	if err == nil && read.Outcome == report.Running {
		if err := r.addUsage(read); err != nil {
			r.log.Debugf("the report has no figures yet: %v", err)
		}
	}
	return read, err
}

// addUsage asks a running container what it has used so far.
func (r *Runtime) addUsage(to *Report) error {
	const patience = 10 * time.Second
	entry, err := cmp.Or(state.Root(report.StateRoot(to)), r.root).Load(to.ID)
	if err != nil {
		return err
	}
	c := r.container(entry)
	defer c.Close()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	soFar, err := sandbox.Call(ctx, c.sandbox, protocol.Usage, c.sandbox.ID())
	if err == nil {
		report.AddUsage(to, soFar)
	}
	return err
}

// FollowOOM calls each for every OOM kill since the container's creation, and
// returns when the container has stopped.
func (c *Container) FollowOOM(ctx context.Context, each func()) error {
	kills := 0
	return report.Follow(ctx, c.entry.ReportDir, c.entry.ID, func(event protocol.Event) {
		if event.Kind != protocol.EventOOM {
			return
		}
		each()
		if kills++; kills == report.MaxEventsPerKind {
			logrus.Warnf("container %s has had %d OOM kills, and further ones are not reported", c.entry.ID, kills)
		}
	})
}
