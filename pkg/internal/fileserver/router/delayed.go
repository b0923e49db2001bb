package router

import (
	"slices"
	"sort"
	"time"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

const (
	maxDelayed = 1024
	// maxDelayedWrites is how many bytes a guest that does not wait for replies can
	// get ahead of its write rate.
	maxDelayedWrites = 8 << 20
)

// Reply is a frame that may not be sent yet.
type Reply struct {
	Due    time.Time
	Frame  []byte
	Export fileshare.ExportID
	// Written counts the bytes that the answered request wrote.
	Written int64
	// Barrier stands in place of a frame.
	Barrier *Barrier
}

// Delayed is a queue by time; replies with the same time keep their order.
type Delayed struct {
	replies []Reply
	written int64
	// LastWrite is when the last reply to a write is due.
	LastWrite time.Time
}

// Add queues a reply. One whose time is past follows all that are due.
func (d *Delayed) Add(r Reply) {
	if now := time.Now(); r.Due.Before(now) {
		r.Due = now
	}
	i := sort.Search(len(d.replies), func(i int) bool { return d.replies[i].Due.After(r.Due) })
	d.replies = slices.Insert(d.replies, i, r)
	d.written += r.Written
	if r.Written > 0 && r.Due.After(d.LastWrite) {
		d.LastWrite = r.Due
	}
}

// Full reports whether so much is delayed that requests must wait.
func (d *Delayed) Full() bool { return len(d.replies) >= maxDelayed || d.written >= maxDelayedWrites }

// Next returns when the first reply is due, or zero if there is none.
func (d *Delayed) Next() time.Time {
	if len(d.replies) == 0 {
		return time.Time{}
	}
	return d.replies[0].Due
}

// AppendDue moves the frames that are due to out, and returns the barriers among them.
func (d *Delayed) AppendDue(out []byte, now time.Time) (_ []byte, barriers []*Barrier) {
	for ; len(d.replies) > 0 && !now.Before(d.replies[0].Due); d.replies = d.replies[1:] {
		out = append(out, d.replies[0].Frame...)
		if b := d.replies[0].Barrier; b != nil {
			barriers = append(barriers, b)
		}
		d.written -= d.replies[0].Written
	}
	return out, barriers
}

// Discard blanks an export's replies, which a new connection would take for its own.
// They still count, or remounting would be a way around the write rate.
func (d *Delayed) Discard(id fileshare.ExportID) {
	for i := range d.replies {
		if d.replies[i].Export == id {
			d.replies[i].Frame = nil
		}
	}
}
