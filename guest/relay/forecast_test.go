package main

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

const node = 5

// settle returns when the relay has acted on what the host has sent.
func (p *peers) settle() {
	p.Helper()
	p.call(control.Sync, fileshare.KindSync)
	p.atAgent(control.Message{Op: control.Sync})
}

func (p *peers) forecast(node uint64, allows fileshare.Answers) {
	p.Helper()
	p.fromHost(fileshare.KindForecast, fuse.Append(nil, fileshare.Forecast{Node: node, Allows: allows}))
	p.settle()
}

func (p *peers) replyFromHost(unique uint64, errno unix.Errno) {
	p.fromHost(fileshare.KindMessage, fuse.Append(nil, fuse.OutHeader{Unique: unique, Error: -int32(errno)}))
}

func (p *peers) atKernel(unique uint64, errno unix.Errno) {
	p.Helper()
	if got, _, _ := fuse.Cut[fuse.OutHeader](p.read(p.kernel, make([]byte, 256))); got.Unique != unique || got.Error != -int32(errno) {
		p.Fatalf("the kernel got %+v, want %d for request %d", got, errno, unique)
	}
}

func TestAnIoctlNeedsNoHost(t *testing.T) {
	p := start(t)
	p.settle()
	p.request(fuse.OpIoctl, node, nil)
	p.atKernel(p.unique, unix.ENOSYS)
}

func TestWhatEndsAForecast(t *testing.T) {
	p := start(t)
	p.settle()
	for _, end := range []func(){
		func() { p.request(fuse.OpGetattr, node, nil); p.atKernel(p.unique, 0) },
		func() { p.request(fuse.OpMkdir, node, nil); p.atHost(fileshare.KindMessage) },
		func() { p.forecast(0, 0) },
		func() {
			p.fromHost(fileshare.KindOrdered, fuse.Append(nil, fuse.OutHeader{}))
			p.atKernel(0, 0)
		},
		func() { p.thread++ },
	} {
		p.forecast(node, fileshare.AnswerAttr)
		end()
		p.request(fuse.OpGetattr, node, nil)
		p.atHost(fileshare.KindMessage)
	}
}

func TestACloseWaitsForTimesUnlessALaterReplyHasConfirmedThem(t *testing.T) {
	p := start(t)
	p.settle()
	for _, c := range []struct {
		chmod   bool
		failure unix.Errno
	}{{true, 0}, {false, 0}, {true, unix.EIO}, {false, unix.EIO}} {
		p.forecast(node, fileshare.AnswerTimes)
		p.request(fuse.OpSetattr, node, fuse.Append(nil, fuse.SetattrIn{Valid: fuse.SetMtime}))
		p.atKernel(p.unique, 0)
		if p.atHost(fileshare.KindAnswered); c.failure != 0 {
			p.replyFromHost(p.unique, c.failure)
		}
		if c.chmod {
			p.request(fuse.OpSetattr, node, fuse.Append(nil, fuse.SetattrIn{Valid: fuse.SetMode}))
			p.atHost(fileshare.KindMessage)
			p.replyFromHost(p.unique, 0)
			p.atKernel(p.unique, 0)
		}
		if p.request(fuse.OpFlush, node, nil); c.chmod && c.failure == 0 {
			p.atHost(fileshare.KindAnswered)
		} else {
			p.atHost(fileshare.KindMessage)
			p.replyFromHost(p.unique, 0)
		}
		p.atKernel(p.unique, c.failure)
	}
}

func TestTimesWaitForTheHostIfACloseHasPassedTheirForecast(t *testing.T) {
	p := start(t)
	p.settle()
	p.request(fuse.OpRelease, node, fuse.Append(nil, fuse.ReleaseIn{Flags: unix.O_WRONLY}))
	p.atKernel(p.unique, 0)
	p.atHost(fileshare.KindAnswered)
	p.forecast(node, fileshare.AnswerTimes)
	p.request(fuse.OpSetattr, node, fuse.Append(nil, fuse.SetattrIn{Valid: fuse.SetMtime}))
	p.atHost(fileshare.KindMessage)
}
