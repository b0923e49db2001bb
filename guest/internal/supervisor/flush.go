package supervisor

import (
	"cmp"
	"context"
	"errors"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// lostWrites is the event for pages of a shared mapping that the host had no room for.
var lostWrites = protocol.Event{Kind: protocol.EventDiskFull, Detail: "a mapped file in the root or a volume"}

// flush brings all writes to the host, and counts the times that it had no room.
func (s *Supervisor) flush(ctx context.Context) error {
	// The kernel tells only one caller of a loss, and the others must see the count.
	s.flushing.Lock()
	defer s.flushing.Unlock()
	err := s.Files.Flush(ctx)
	if isFull(err) {
		s.losses.Add(1)
	}
	return err
}

func isFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

// flushedStatus returns the status of an ended process once its writes are on
// the host. If some are not, no status may claim that they arrived.
func (c *container) flushedStatus(p *task, status int) int {
	if err := c.sandbox.flush(context.Background()); err != nil && !isFull(err) {
		logrus.Fatalf("write the files of %s to the host: %v", c.id, err)
	}
	// The kernel does not say whose pages they were.
	if c.sandbox.losses.Load() == p.lossesAtStart {
		return status
	}
	p.StandIn.Emit(lostWrites)
	return statusAfterLoss(status)
}

// releaseDisks returns the container's status once its disks are written.
func (c *container) releaseDisks(status int) int {
	for _, destination := range c.mounts.ReleaseDisks() {
		c.runs.Watch().EmitOwn(protocol.Event{Kind: protocol.EventDiskFull, Detail: destination})
		status = statusAfterLoss(status)
	}
	return status
}

// statusAfterLoss is no success. On a local disk, the write itself would have raised SIGBUS.
func statusAfterLoss(status int) int { return cmp.Or(status, 128+int(unix.SIGBUS)) }
