package shim

import (
	"context"

	apievents "github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/events"
	topics "github.com/containerd/containerd/runtime"
	"github.com/sirupsen/logrus"
)

// eventQueue publishes events in the order in which they were sent, without
// making the sender wait for a daemon that may be restarting.
type eventQueue struct {
	publish func(events.Event)
	pending chan func()
}

func newEventQueue(ctx context.Context, publisher events.Publisher) *eventQueue {
	q := &eventQueue{pending: make(chan func(), 1024)}
	q.publish = func(event events.Event) {
		topic := topicOf(event)
		if err := publisher.Publish(ctx, topic, event); err != nil {
			logrus.WithError(err).Warnf("publish %s; it will be retried", topic)
		}
	}
	go func() {
		for next := range q.pending {
			next()
		}
	}()
	return q
}

func (q *eventQueue) send(event events.Event) {
	q.pending <- func() { q.publish(event) }
}

// flush waits until everything sent so far has been published.
func (q *eventQueue) flush(ctx context.Context) error {
	flushed := make(chan struct{})
	q.pending <- func() { close(flushed) }
	select {
	case <-flushed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func topicOf(event events.Event) string {
	switch event.(type) {
	case *apievents.TaskCreate:
		return topics.TaskCreateEventTopic
	case *apievents.TaskStart:
		return topics.TaskStartEventTopic
	case *apievents.TaskPaused:
		return topics.TaskPausedEventTopic
	case *apievents.TaskResumed:
		return topics.TaskResumedEventTopic
	case *apievents.TaskExecAdded:
		return topics.TaskExecAddedEventTopic
	case *apievents.TaskExecStarted:
		return topics.TaskExecStartedEventTopic
	case *apievents.TaskCheckpointed:
		return topics.TaskCheckpointedEventTopic
	case *apievents.TaskOOM:
		return topics.TaskOOMEventTopic
	case *apievents.TaskExit:
		return topics.TaskExitEventTopic
	case *apievents.TaskDelete:
		return topics.TaskDeleteEventTopic
	default:
		return topics.TaskUnknownTopic
	}
}
