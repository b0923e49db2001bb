package shim

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/containerd/containerd/api/events"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/failure"
)

// forwardOOMs sends TaskOOM for each OOM kill in the guest, until the container
// stops. A stream that breaks is opened again, for the last time after the exit.
func (c *container) forwardOOMs(ctx context.Context) {
	for pause := time.Second; ; pause = min(2*pause, time.Minute) {
		last := c.isEnding()
		err := c.followOOMs(ctx)
		switch {
		case err == nil:
			return
		case last || errors.Is(err, failure.NotExist):
			logrus.WithError(err).Errorf("OOM events of container %s may be lost", c.id)
			return
		}
		logrus.WithError(err).Warnf("follow the OOM events of container %s; trying again in %v", c.id, pause)
		select {
		case <-c.ending:
		case <-time.After(pause):
		}
	}
}

// followOOMs reads one stream, which begins with the container's first event.
func (c *container) followOOMs(ctx context.Context) error {
	stream, output := io.Pipe()
	defer stream.Close()
	go func() {
		output.CloseWithError(c.runtime.run(ctx, output, "events", "--interval", "0s", c.id))
	}()
	for decoder, seen := json.NewDecoder(stream), uint64(0); ; {
		var event struct {
			Type string `json:"type"`
		}
		if err := decoder.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if event.Type != "oom" {
			continue
		}
		if seen++; seen > c.oomKills.Load() {
			c.oomKills.Store(seen)
			c.events.send(&events.TaskOOM{ContainerID: c.id})
		}
	}
}
