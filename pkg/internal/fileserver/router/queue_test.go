package router

import (
	"bytes"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

func TestABarrierWaitsForAStalledWorkerOnlyIfDataWouldBeLost(t *testing.T) {
	writeBack := fuse.Append(fuse.Append(nil, fuse.InHeader{Opcode: fuse.OpWrite}), fuse.IOIn{IOFlags: fuse.WriteCache})
	for name, c := range map[string]struct {
		barrier fileshare.Kind
		queued  []byte
		echoed  bool
	}{
		"a sync":                   {fileshare.KindSync, writeBack, true},
		"a flush":                  {fileshare.KindFlush, nil, true},
		"a flush behind a mapping": {fileshare.KindFlush, writeBack, false},
	} {
		r, healthy := New()
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _, _ = unix.Close(pair[0]), unix.Close(pair[1]) }()
		expect := func(when string, want bool) {
			sent := make([]byte, 4096)
			_, _, _ = unix.Recvfrom(pair[1], sent, unix.MSG_PEEK)
			if bytes.Contains(sent, []byte("token")) != want {
				t.Errorf("%s, %s: echoed is %t", name, when, !want)
			}
		}
		r.attach(&stream{fd: pair[0]})
		hung := r.NewQueue()
		r.Route(1, hung)
		r.enqueue(fileshare.Frame{Kind: fileshare.KindMessage, Export: 1, Payload: c.queued})
		r.enqueue(fileshare.Frame{Kind: c.barrier, Payload: []byte("token")})
		j, _ := healthy.Next()
		healthy.Send(NewBatch(nil), []*Barrier{j.Barrier})
		expect("before the stall", false)
		hung.setStalled(true)
		expect("after it", c.echoed)
		hung.Send(NewBatch(nil), []*Barrier{j.Barrier})
		expect("in the end", true)
	}
}
