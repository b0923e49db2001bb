package passthrough

import (
	"slices"
	"sort"
	"time"
)

// heldFrame is a frame that may not be sent yet.
type heldFrame struct {
	due    time.Time
	frame  []byte
	export *export // of a reply
	bytes  int64   // that the answered request wrote
	// barrier stands in place of a frame.
	barrier *barrier
}

// heldFrames is a queue by time; frames with the same time keep their order.
type heldFrames struct {
	frames    []heldFrame
	bytes     int64
	lastWrite time.Time // when the last reply to a write is due
}

func (h *heldFrames) add(f heldFrame) {
	if now := time.Now(); f.due.Before(now) {
		f.due = now
	}
	i := sort.Search(len(h.frames), func(i int) bool { return h.frames[i].due.After(f.due) })
	h.frames = slices.Insert(h.frames, i, f)
	h.bytes += f.bytes
	if f.bytes > 0 && f.due.After(h.lastWrite) {
		h.lastWrite = f.due
	}
}

func (h *heldFrames) next() time.Time {
	if len(h.frames) == 0 {
		return time.Time{}
	}
	return h.frames[0].due
}

func (h *heldFrames) appendDue(out []byte, now time.Time) (_ []byte, barriers []*barrier) {
	for reached(h.next(), now) {
		out = append(out, h.frames[0].frame...)
		if b := h.frames[0].barrier; b != nil {
			barriers = append(barriers, b)
		}
		h.bytes -= h.frames[0].bytes
		h.frames = h.frames[1:]
	}
	return out, barriers
}

// discard blanks e's replies, which a new connection would take for its own.
// They still count, or remounting would be a way around the write rate.
func (h *heldFrames) discard(e *export) {
	for i := range h.frames {
		if h.frames[i].export == e {
			h.frames[i].frame = nil
		}
	}
}
