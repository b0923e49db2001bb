package report

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// ErrNotFound is returned for a container that has no report.
var ErrNotFound = errors.New("no report")

const unexplained = "its process on the host ended without an exit status"

// maxJournal is twice what a [Recorder] writes for a guest that fills every field
// of every event and run with the bytes that have the longest escapes.
const maxJournal = 20 << 20

// followInterval is how often [Follow] looks for events. To be woken instead,
// each container would take one of the 128 inotify instances that root has.
const followInterval = 250 * time.Millisecond

// Read returns the report of a container, running or deleted.
func Read(key Key) (*Report, error) {
	j, err := openJournal(key)
	if err != nil {
		return nil, err
	}
	return j.readAll(key.Dir)
}

// ReadDraft returns the report of a container that is still being created.
func ReadDraft(key Key) (*Report, error) {
	paths, err := key.paths()
	if err != nil {
		return nil, err
	}
	f, err := os.Open(paths.draft)
	if err != nil {
		return nil, err
	}
	return newJournal(f, key.ID).readAll(key.Dir)
}

// readAll also closes the journal.
func (j *journal) readAll(dir string) (*Report, error) {
	defer j.file.Close()
	// In this order, an exit just before the lock is dropped is not missed.
	live := isLive(j.file)
	if err := j.advance(func(protocol.Event) {}); err != nil {
		return nil, err
	}
	if !live && !j.hasEnded() {
		j.failure = unexplained
		if disk := new(unix.Statfs_t); unix.Statfs(dir, disk) == nil && disk.Blocks > 0 && disk.Bavail == 0 {
			j.failure += ", or could not record one: the disk of " + dir + " is full"
		}
	}
	return j.report(), nil
}

// Follow calls each for every event of a container, from the first. It
// returns after the last, or with the context's error.
func Follow(ctx context.Context, key Key, each func(protocol.Event)) error {
	j, err := openJournal(key)
	if err != nil {
		return err
	}
	defer j.file.Close()
	// The end is seen at once, when the writer's lock goes. After a cancelled
	// call, this goroutine stays until then.
	raw, err := j.file.SyscallConn()
	if err != nil {
		return err
	}
	unlocked := make(chan struct{}, 1)
	go func() {
		_ = raw.Control(func(fd uintptr) { _ = unix.Flock(int(fd), unix.LOCK_SH) }) // The next look tells.
		unlocked <- struct{}{}
	}()
	for ticks := time.Tick(followInterval); ; {
		live := isLive(j.file)
		if err := j.advance(each); err != nil || !live || j.hasEnded() {
			return err
		}
		select {
		case <-ticks:
		case <-unlocked:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// journal is a journal that is being read.
type journal struct {
	file   *os.File
	offset int64 // of the first line that is not yet in the history
	history
}

func openJournal(key Key) (*journal, error) {
	f, err := key.open()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, key.errNotFound()
	}
	if err != nil {
		return nil, fmt.Errorf("read the report of %s: %w", key.ID, err)
	}
	return newJournal(f, key.ID), nil
}

func newJournal(f *os.File, id string) *journal {
	return &journal{file: f, history: history{header: header{ID: id}}}
}

// advance folds in the whole lines that are new. A line with no end is still
// being written, or was cut short by a crash.
func (j *journal) advance(each func(protocol.Event)) error {
	data, err := io.ReadAll(io.NewSectionReader(j.file, j.offset, maxJournal-j.offset))
	if err != nil {
		return fmt.Errorf("read %s: %w", j.file.Name(), err)
	}
	if j.offset+int64(len(data)) == maxJournal {
		return fmt.Errorf("%s is damaged: it is longer than any journal that csbx writes", j.file.Name())
	}
	for line := range bytes.Lines(data[:bytes.LastIndexByte(data, '\n')+1]) {
		j.offset += int64(len(line))
		var e entry
		if json.Unmarshal(line, &e) != nil {
			// A write that met a full disk ran into the next one.
			j.truncated = true
			continue
		}
		if e.Header != nil && e.Header.Version != formatVersion {
			return fmt.Errorf("%s has format %d, and this csbx reads format %d", j.file.Name(), e.Header.Version, formatVersion)
		}
		j.add(e)
		if e.Event != nil {
			each(*e.Event)
		}
	}
	return nil
}
