// Package share mounts the host's exports in the guest, through the file relay.
package share

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

var errRelayGone = errors.New("the file relay has exited")

// Relay is a running relay process. It is safe for concurrent use.
type Relay struct {
	socket int // open for good, so that no sender can meet a reused number
	done   chan struct{}

	callsMu  sync.Mutex
	calls    map[uint64]chan uint64
	lastCall uint64

	mountsMu sync.Mutex
	mounts   map[fileshare.ExportID]*mount

	// settled is a count of write-backs that are all known to be on the host.
	settled atomic.Uint64
	// rounds is shared by the replayers' rounds. Hold takes all of it.
	rounds *semaphore.Weighted
}

// Start runs the relay. onFull is told of requests that an export's write
// budget refused; pid is 0 when the kernel was writing back a mapping. It must
// not call Sync or Flush.
func Start(relayPath string, onFull func(id fileshare.ExportID, pid int, command string)) (*Relay, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("start the file relay: %w", err)
	}
	theirs := os.NewFile(uintptr(pair[1]), "relay control")
	defer theirs.Close()

	cmd := exec.Command(relayPath)
	// The relay's loop blocks without telling the scheduler. These settings keep
	// the runtime from signalling it and from waking threads beside it.
	cmd.Env = []string{"GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1"}
	cmd.Stderr = os.Stderr
	cmd.ExtraFiles = []*os.File{theirs}
	if err := cmd.Start(); err != nil {
		_ = unix.Close(pair[0])
		return nil, fmt.Errorf("start the file relay: %w", err)
	}
	r := &Relay{
		socket: pair[0],
		done:   make(chan struct{}),
		calls:  map[uint64]chan uint64{},
		mounts: map[fileshare.ExportID]*mount{},
		rounds: semaphore.NewWeighted(allRounds),
	}
	go func() {
		r.listen(onFull)
		close(r.done)
		_ = cmd.Wait() // a reaper may have been first
	}()
	return r, nil
}

func (r *Relay) listen(onFull func(fileshare.ExportID, int, string)) {
	for {
		m, _, err := control.Receive(r.socket)
		if err != nil {
			return
		}
		switch m.Op {
		case control.Full:
			onFull(m.Export, int(m.Value), unix.ByteSliceToString(m.Command[:]))
		case control.Prune:
			r.prune(m.Export)
		case control.Changed:
			r.changed(m.Export)
		case control.WriteBack:
			r.writeBack(m.Export)
		default:
			r.callsMu.Lock()
			if answer := r.calls[m.Call]; answer != nil {
				answer <- m.Value
			}
			r.callsMu.Unlock()
		}
	}
}

// Done is closed when the relay has exited, as it does when the host closes the
// stream. Every mount fails from then on.
func (r *Relay) Done() <-chan struct{} { return r.done }

// Attach gives the relay its stream, which must be connected, and makes it
// non-blocking. The caller still closes its own copy.
func (r *Relay) Attach(stream *os.File) error {
	raw, err := stream.SyscallConn()
	if err == nil {
		var sendErr error
		err = raw.Control(func(fd uintptr) {
			sendErr = control.Send(r.socket, control.Message{Op: control.Attach}, int(fd))
		})
		err = errors.Join(err, sendErr)
	}
	if err != nil {
		return fmt.Errorf("attach the file stream: %w", err)
	}
	return nil
}

// KeepTime has the relay step this machine's clock forward whenever it is behind
// the host's, so that no file just written lies in its future.
func (r *Relay) KeepTime() error {
	if err := control.Send(r.socket, control.Message{Op: control.KeepTime}); err != nil {
		return fmt.Errorf("%w: %w", errRelayGone, err)
	}
	return nil
}

// Sync returns when every host change made before the call has been
// invalidated in the guest, but for those on a file system that hangs.
func (r *Relay) Sync(ctx context.Context) error {
	if _, err := r.call(ctx, control.Sync); err != nil {
		return fmt.Errorf("wait for the host's file changes: %w", err)
	}
	return nil
}

func (r *Relay) call(ctx context.Context, op control.Op) (uint64, error) {
	answer := make(chan uint64, 1)
	r.callsMu.Lock()
	r.lastCall++
	id := r.lastCall
	r.calls[id] = answer
	r.callsMu.Unlock()
	defer func() {
		r.callsMu.Lock()
		defer r.callsMu.Unlock()
		delete(r.calls, id)
	}()

	if err := control.Send(r.socket, control.Message{Op: op, Call: id}); err != nil {
		return 0, fmt.Errorf("%w: %w", errRelayGone, err)
	}
	select {
	case value := <-answer:
		return value, nil
	case <-r.done:
		return 0, errRelayGone
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}
