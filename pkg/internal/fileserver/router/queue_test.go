package router

import (
	"bytes"
	"os"
	"testing"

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
		stream, err := os.Create(t.TempDir() + "/stream")
		if err != nil {
			t.Fatal(err)
		}
		defer stream.Close()
		expect := func(when string, want bool) {
			sent, _ := os.ReadFile(stream.Name())
			if bytes.Contains(sent, []byte("token")) != want {
				t.Errorf("%s, %s: echoed is %t", name, when, !want)
			}
		}
		r.attach(stream)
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
