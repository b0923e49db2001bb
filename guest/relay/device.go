package main

import (
	"bytes"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// device is the FUSE connection of one mount.
type device struct {
	export fileshare.ExportID
	fd     int
	// ordered holds notifications. They take inode and page locks whose holders
	// wait for replies, so they cannot be written by the loop.
	ordered queue
	// stall is closed while the export's file system does not answer. Requests
	// then stay with the kernel, where a fatal signal can still end them.
	stall chan struct{}
	// locked has the files on which a lock has been asked for, which a close may release.
	locked nodeFilter
	// systemChanged says that the host has changed a system directory of the export.
	systemChanged bool
	forecasts     forecasts
	late          unconfirmed
	// released has the file that was last closed, for each place among the forecasts.
	released [len(forecasts{})]uint64
}

func newDevice(export fileshare.ExportID, fd int) *device {
	return &device{export: export, fd: fd, stall: make(chan struct{})}
}

func (d *device) stalled() bool {
	select {
	case <-d.stall:
		return true
	default:
		return false
	}
}

func (d *device) setStalled(stalled bool) {
	switch {
	case stalled == d.stalled():
	case stalled:
		close(d.stall)
	default:
		d.stall = make(chan struct{})
	}
}

func (d *device) deliver(f fileshare.Frame) error {
	switch f.Kind {
	case fileshare.KindMessage, fileshare.KindOrdered:
		d.toKernel(f)
	case fileshare.KindForecast:
		forecast, _, _ := fuse.Cut[fileshare.Forecast](f.Payload)
		d.addForecast(forecast)
	case fileshare.KindSystemChanged:
		d.systemChanged = true
	case fileshare.KindStalled, fileshare.KindResumed:
		d.setStalled(f.Kind == fileshare.KindStalled)
	default:
		return fmt.Errorf("frame of unknown kind %d", f.Kind)
	}
	return nil
}

// toKernel ignores errors: they say that the request was aborted, or that the
// inode or name to invalidate is not cached.
func (d *device) toKernel(f fileshare.Frame) {
	header, _, _ := fuse.Cut[fuse.OutHeader](f.Payload)
	isReply := header.Unique != 0
	if !isReply {
		clear(d.forecasts[:])
	} else if d.late.node != 0 {
		if !d.late.review(&header) {
			return
		}
		fuse.Append(f.Payload[:0], header)
	}
	if f.Kind == fileshare.KindMessage || isReply && d.ordered.idle() {
		_, _ = transfer(unix.SYS_WRITE, d.fd, f.Payload)
		return
	}
	message := bytes.Clone(f.Payload)
	d.ordered.add(func() { _, _ = unix.Write(d.fd, message) })
}

// mark returns a function that waits until the notifications so far have taken
// effect, or until the export stalls.
func (d *device) mark() (wait func()) {
	done, stall := make(chan struct{}), d.stall
	d.ordered.add(func() { close(done) })
	return func() {
		select {
		case <-done:
		case <-stall:
		}
	}
}
