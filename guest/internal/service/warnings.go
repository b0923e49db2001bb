package service

import (
	"context"
	"slices"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/protocol"
)

// warnings hands what libcontainer logs to the calls that are under way. It has
// one logger for all containers and their init children, so calls that overlap
// get each other's lines; taking turns would let a paused container stall all.
type warnings struct {
	mu    sync.Mutex
	calls map[*protocol.Warnings]bool
}

// Levels implements [logrus.Hook].
func (w *warnings) Levels() []logrus.Level {
	return []logrus.Level{logrus.ErrorLevel, logrus.WarnLevel}
}

// Fire implements [logrus.Hook].
func (w *warnings) Fire(entry *logrus.Entry) error {
	line := entry.Message
	if cause, ok := entry.Data[logrus.ErrorKey].(error); ok {
		line += ": " + cause.Error()
	}
	// One byte more lets the host see that the line was cut.
	line = line[:min(len(line), protocol.MaxWarningLength+1)]
	w.mu.Lock()
	defer w.mu.Unlock()
	for call := range w.calls {
		if len(call.Lines) < protocol.MaxWarnings && !slices.Contains(call.Lines, line) {
			call.Lines = append(call.Lines, line)
		}
	}
	return nil
}

// warned adapts a handler, to answer with what was logged while it ran.
func warned[Request any](w *warnings, handler func(context.Context, Request) error) func(context.Context, Request) (protocol.Warnings, error) {
	return func(ctx context.Context, request Request) (protocol.Warnings, error) {
		var logged protocol.Warnings
		w.mu.Lock()
		w.calls[&logged] = true
		w.mu.Unlock()
		err := handler(ctx, request)
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.calls, &logged)
		return logged, err
	}
}
