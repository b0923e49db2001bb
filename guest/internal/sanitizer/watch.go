// Package sanitizer gives a container's sanitizers the defaults that its profile calls
// for, and reads their reports, and those of libFuzzer and valgrind.
//
// It changes neither what they write nor where to. All that it reads is the
// workload's own text, so a program can invent a finding, as it could by having the bug.
package sanitizer

import (
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/guest/internal/tap"
)

const (
	// exitPatience is how long a finding waits to learn its process's status.
	exitPatience = time.Second
	// maxReporters bounds the processes whose reports are followed at once.
	maxReporters = 256
)

// Watch serves the sanitizers of one container.
type Watch struct {
	root *root
	gate *gate
	// drain returns once [Watch.Handle] has had the calls so far.
	drain func()
	found func(Finding)

	mu        sync.Mutex // Guards the fields below, and is held while found is called.
	reporters map[int]*reporter
	// flushing says that a flush is due.
	flushing bool
}

// Start watches the container whose first process is initPID, and calls found for each
// finding.
func Start(initPID int, drain func(), found func(Finding)) (w *Watch, err error) {
	w = &Watch{drain: drain, found: found, reporters: map[int]*reporter{}}
	if w.root, err = openRoot(initPID); err != nil {
		return nil, err
	}
	if w.gate, err = openGate(w.root); err != nil {
		w.root.close()
		return nil, fmt.Errorf("hold the opens of %s: %w", DefaultsDir, err)
	}
	if err := w.root.coverCorePattern(); err != nil {
		logrus.WithError(err).Warn("afl-fuzz will object to the guest's core_pattern")
	}
	return w, nil
}

// Handle takes a write, or a call that ends its process.
func (w *Watch) Handle(c tap.Call) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := w.reporters[c.PID]
	switch {
	case r != nil && c.Status() != 0:
		r.fail(c.Status())
		w.deliver(r, true)
		return
	case r == nil && len(w.reporters) == maxReporters:
		return
	case r == nil:
		r = &reporter{}
	}
	if r.read(c); !r.isReporting() {
		return
	}
	w.reporters[c.PID] = r
	if !w.flushing {
		w.flushing = true
		time.AfterFunc(exitPatience, w.Flush)
	}
}

func (w *Watch) deliver(r *reporter, ended bool) {
	for _, f := range r.take(ended) {
		w.found(w.withProgram(f))
	}
}

// withProgram gives the program its path, where a stack has only its name.
func (w *Watch) withProgram(f Finding) Finding {
	f.Stack = slices.Clone(f.Stack)
	program := w.gate.programOf(f.PID)
	for i := range f.Stack {
		if f.Stack[i].Module == path.Base(program) {
			f.Stack[i].Module = program
		}
	}
	return f
}

// Flush passes on each finding whose report is whole, or whose process has ended.
func (w *Watch) Flush() {
	w.drain()
	ended := w.ended()
	// Their last words may have come since the first look.
	w.drain()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.flushing = false
	for _, pid := range slices.Sorted(maps.Keys(w.reporters)) {
		if w.deliver(w.reporters[pid], ended[pid]); ended[pid] {
			delete(w.reporters, pid)
		}
	}
}

func (w *Watch) ended() map[int]bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	ended := map[int]bool{}
	for pid := range w.reporters {
		// A first thread that has left others behind is a zombie too.
		stat := proc.StatOf(pid)
		ended[pid] = stat.State == "" || stat.State == "Z" && stat.Threads <= 1
	}
	return ended
}

// CrashOf returns what valgrind has said of a crash of its program. The core of
// such a process has only valgrind's own stack.
func (w *Watch) CrashOf(pid int) (Finding, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if r := w.reporters[pid]; r != nil && r.crash != nil {
		return *r.crash, true
	}
	return Finding{}, false
}

// Open opens a file of the container that the finding's process could read, or returns nil.
func (w *Watch) Open(f Finding, name string) *os.File { return w.root.openFor(f.user, name) }

// Close ends the watch.
func (w *Watch) Close() {
	w.root.close()
	// The kernel takes a grace period over this.
	go w.gate.group.Close()
}
