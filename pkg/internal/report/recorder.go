package report

import (
	"cmp"
	"encoding/json"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/protocol"
)

// The bounds on a journal. Each kind has its own, so that a flood of denied
// names cannot crowd out the event that ends the container.
const (
	MaxEventsPerKind = 64
	maxDetail        = 256
	maxCommand       = 64
	maxFailure       = 1024
	maxHeader        = 16 << 10
)

const (
	blockSize = 4 << 10
	// endRoom is kept free on the disk for the last lines of a journal: that the
	// disk filled, the event that ended the container, and how it ended.
	endRoom = 3 << 10
)

// Recorder appends to a journal. It is safe for concurrent use, touches no
// path, and trusts nothing that it is given.
type Recorder struct {
	mu      sync.Mutex
	file    *os.File
	history history
	seen    map[protocol.Event]bool
	counts  map[protocol.EventKind]int
	// dataFull is the event for a full data folder.
	dataFull protocol.Event
	// size is that of the journal, and room what it is sure to have on the disk.
	size, room int64
	// unwritten are the events that there was no room for.
	unwritten         []protocol.Event
	runs, routineRuns runBudget
}

// NewRecorder returns a recorder on a file from [Create].
func NewRecorder(f *os.File) *Recorder {
	r := &Recorder{file: f, seen: map[protocol.Event]bool{}, counts: map[protocol.EventKind]int{}}
	// The header names the profile, on which the remedies depend.
	var first entry
	if err := json.NewDecoder(io.NewSectionReader(f, 0, maxHeader)).Decode(&first); err != nil {
		logrus.WithError(err).Warn("cannot read the header of the container's report")
	}
	r.history.add(first)
	r.dataFull = protocol.Event{Kind: protocol.EventDiskFull, Detail: "the data directory"}
	if first.Header != nil {
		r.size, _ = f.Seek(0, io.SeekEnd) // It was just read.
		r.room = blockSize
		r.dataFull.Detail += " " + protocol.Printable(first.Header.Data, maxDetail)
	}
	return r
}

func printable(event protocol.Event) protocol.Event {
	event.Detail = protocol.Printable(event.Detail, maxDetail)
	event.Command = protocol.Printable(event.Command, maxCommand)
	event.Fault = event.Bounded()
	return event
}

// Event records a meeting with a guard, unless it is a repeat.
func (r *Recorder) Event(event protocol.Event) {
	if _, known := guards[event.Kind]; !known {
		return
	}
	if event = printable(event); event.Kind == protocol.EventDiskFull && event.Detail == "" {
		event = r.dataFull
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.seen[event], r.history.hasEnded():
	case r.counts[event.Kind] < MaxEventsPerKind:
		r.seen[event] = true
		r.counts[event.Kind]++
		r.addEvent(event)
	default:
		r.truncate()
	}
}

// addEvent writes an event only if that leaves room for the journal's end.
func (r *Recorder) addEvent(event protocol.Event) {
	e := entry{Event: &event}
	if event == r.dataFull || r.makeRoom(len(encode(e))+endRoom) {
		r.append(e)
		return
	}
	r.history.add(e)
	r.unwritten = append(r.unwritten, event)
	r.truncate()
	if !r.seen[r.dataFull] {
		r.seen[r.dataFull] = true
		r.append(entry{Event: &r.dataFull})
	}
}

func (r *Recorder) makeRoom(more int) bool {
	if needed := r.size + int64(more); needed > r.room {
		needed = (needed + blockSize - 1) / blockSize * blockSize
		if reserve(r.file, needed) != nil {
			return false
		}
		r.room = needed
	}
	return true
}

func (r *Recorder) truncate() {
	if !r.history.truncated {
		r.append(entry{Truncated: true})
	}
}

// Exit records how the container ended, and ends the journal.
func (r *Recorder) Exit(exit protocol.Exit) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if cause, found := lastFatal(r.history.events, exit.Status); found && !r.history.hasEnded() && slices.Contains(r.unwritten, cause) {
		r.write(entry{Event: &cause})
	}
	r.append(entry{Exit: &exit})
}

// Fail records that the sandbox was lost, and ends the journal.
func (r *Recorder) Fail(reason string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.append(entry{Failure: protocol.Printable(cmp.Or(reason, unexplained), maxFailure)})
}

// Verdict returns the line for the container's stderr, without a line end, or
// "" when no guard was met, or its runs have said all.
func (r *Recorder) Verdict() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, line := r.history.result(0)
	return line
}

func (r *Recorder) append(e entry) {
	if r.history.hasEnded() {
		return
	}
	r.history.add(e)
	r.write(e)
}

// write appends a line in a single write. A failure costs the report, but not
// the verdict or the container.
func (r *Recorder) write(e entry) {
	n, err := r.file.Write(encode(e))
	r.size += int64(n)
	if err != nil {
		logrus.WithError(err).Warn("cannot add to the container's report")
	}
}

func encode(e entry) []byte {
	line, _ := json.Marshal(e) // Nothing in an entry can fail to encode.
	return append(line, '\n')
}
