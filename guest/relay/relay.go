package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/clock"
	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// maxAnswered bounds the bytes that wait in relay.answered.
const maxAnswered = 16 << 10

// relay is one poll loop, so that a request costs no switch between threads.
type relay struct {
	agent    int
	stream   int // -1 until attached
	devices  []*device
	keepTime bool

	in      fileshare.Decoder
	request []byte // room for one frame from the kernel
	backlog []byte // what the stream has yet to accept
	// detached says that this stream has had its last frame, and deferred holds
	// those for the next.
	detached bool
	deferred []byte

	// answered holds the requests that the relay has answered itself, or that need no answer. They go
	// along with the next frame, or when a burst of requests ends.
	answered []byte

	// replyDue says that a request has just gone to the host.
	replyDue bool
	spinner  fileshare.Spinner

	writeBacks uint64
	// toAgent holds messages, since sending one may block.
	toAgent queue
}

func newRelay(agent int) *relay {
	return &relay{agent: agent, stream: -1, request: make([]byte, fileshare.HeaderSize+fileshare.MaxPayload)}
}

// run relays until the agent or the host goes away.
func (r *relay) run() error {
	waiter, err := newWaiter()
	if err != nil {
		return fmt.Errorf("make an epoll instance: %w", err)
	}
	var fds []unix.PollFd
	for {
		fds = append(fds[:0],
			unix.PollFd{Fd: int32(r.agent), Events: unix.POLLIN},
			unix.PollFd{Fd: int32(r.stream), Events: unix.POLLIN})
		if len(r.backlog) > 0 {
			fds[1].Events |= unix.POLLOUT
		} else if r.stream >= 0 && !r.detached {
			for _, d := range r.devices {
				fds = append(fds, unix.PollFd{Fd: int32(d.fd), Events: unix.POLLIN})
				if d.stalled() {
					fds[len(fds)-1].Fd = -1
				}
			}
		}
		ready, err := r.hold(fds)
		switch {
		case ready || err != nil:
		case len(r.answered) > 0:
			if err := r.send(nil); err != nil {
				return err
			}
			continue
		default:
			err = waiter.park(fds)
		}
		if err != nil {
			return fmt.Errorf("poll: %w", err)
		}
		if err := r.step(fds[0].Revents, fds[1].Revents, fds[2:]); err != nil {
			return err
		}
	}
}

func (r *relay) step(agent, stream int16, devices []unix.PollFd) error {
	// Backwards, because forward removes a device that has been unmounted.
	for i, d := range slices.Backward(devices) {
		if d.Revents != 0 {
			if _, err := r.forward(r.devices[i]); err != nil {
				return err
			}
		}
	}
	if stream&^unix.POLLOUT != 0 {
		if err := r.receive(); err != nil {
			return err
		}
	}
	if stream&unix.POLLOUT != 0 {
		n, err := r.write(r.backlog)
		if err != nil {
			return err
		}
		if r.backlog = r.backlog[n:]; len(r.backlog) == 0 {
			r.backlog = nil
		}
	}
	if agent != 0 {
		return r.obey()
	}
	return nil
}

// forward passes one request to the host, and reports whether there was one.
func (r *relay) forward(d *device) (bool, error) {
	n, errno := transfer(unix.SYS_READ, d.fd, r.request[fileshare.HeaderSize:])
	switch errno {
	case 0:
	case unix.EAGAIN:
		return false, nil
	case unix.ENODEV, unix.ECONNABORTED:
		return false, r.remove(d.export)
	default:
		return false, fmt.Errorf("read a request for export %d: %w", d.export, errno)
	}
	frame := r.request[:fileshare.HeaderSize+n]
	if fuse.IsWriteBack(frame[fileshare.HeaderSize:]) {
		r.writeBacks++
	}
	request, _ := fuse.Parse(frame[fileshare.HeaderSize:])
	if d.answerQuery(request) {
		return true, nil
	}
	kind, mayWait := fileshare.KindMessage, request.Opcode == fuse.OpForget || request.Opcode == fuse.OpBatchForget
	answered := d.answer(request)
	if answered {
		kind, mayWait = fileshare.KindAnswered, !isUrgent(request)
	} else {
		d.late.passOn(request)
		r.replyDue = r.replyDue || !mayWait
	}
	if !answered || request.Opcode != fuse.OpSetattr {
		d.forecasts.drop(request.Node)
	}
	if request.Opcode == fuse.OpRelease {
		*d.lastReleased(request.Node) = request.Node
	}
	if fileshare.PutHeader(frame, kind, d.export); !mayWait || len(r.answered) >= maxAnswered {
		return true, r.send(frame)
	}
	r.answered = append(r.answered, frame...)
	return true, nil
}

// send never waits, since the host may itself be waiting to send.
func (r *relay) send(frame []byte) error {
	if len(r.answered) > 0 {
		frame = append(r.answered, frame...)
		r.answered = frame[:0]
	}
	if r.detached {
		r.deferred = append(r.deferred, frame...)
		return nil
	}
	if len(r.backlog) == 0 && r.stream >= 0 {
		n, err := r.write(frame)
		if err != nil {
			return err
		}
		frame = frame[n:]
	}
	r.backlog = append(r.backlog, frame...)
	return nil
}

// write returns how much of b the stream took.
func (r *relay) write(b []byte) (int, error) {
	done := 0
	for done < len(b) {
		n, errno := transfer(unix.SYS_WRITE, r.stream, b[done:])
		if errno != 0 && errno != unix.EAGAIN {
			return done, fmt.Errorf("write to the host: %w", errno)
		}
		if n == 0 {
			break
		}
		done += n
	}
	return done, nil
}

// receive reads up to the end of a frame, or until the stream runs dry.
func (r *relay) receive() error {
	for {
		n, errno := transfer(unix.SYS_READ, r.stream, r.in.Space())
		switch {
		case errno == unix.EAGAIN:
			return nil
		case errno != 0:
			return fmt.Errorf("read from the host: %w", errno)
		case n == 0:
			return errors.New("the host closed the stream")
		}
		r.in.Filled(n)
		delivered := false
		for {
			frame, ok, err := r.in.Next()
			if err != nil {
				return err
			}
			if !ok {
				break
			}
			if err := r.deliver(frame); err != nil {
				return err
			}
			delivered = true
		}
		if delivered {
			return nil
		}
	}
}

func (r *relay) deliver(f fileshare.Frame) error {
	switch f.Kind {
	case fileshare.KindTime:
		if r.keepTime {
			return clock.CatchUp(time.Unix(0, int64(binary.LittleEndian.Uint64(f.Payload))))
		}
	case fileshare.KindSync:
		r.finishSync(echo(control.Sync, f.Payload))
	case fileshare.KindFlush:
		r.tell(&r.toAgent, echo(control.Flush, f.Payload))
	case fileshare.KindDetach:
		_ = unix.Close(r.stream)
		r.stream = -1
		r.tell(&r.toAgent, echo(control.Detach, f.Payload))
	case fileshare.KindChanged:
		r.tell(&r.toAgent, control.Message{Op: control.Changed, Export: f.Export})
	case fileshare.KindWriteBack:
		r.tell(&r.toAgent, control.Message{Op: control.WriteBack, Export: f.Export})
	case fileshare.KindFull:
		m := control.Message{Op: control.Full, Export: f.Export, Value: uint64(binary.LittleEndian.Uint32(f.Payload))}
		// The process still waits for its refusal, and may be gone when the agent looks.
		command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", m.Value))
		copy(m.Command[:], bytes.TrimSuffix(command, []byte("\n")))
		r.tell(&r.toAgent, m)
	case fileshare.KindPrune:
		if i := r.find(f.Export); i >= 0 {
			r.tell(&r.devices[i].ordered, control.Message{Op: control.Prune, Export: f.Export})
		}
	default:
		if i := r.find(f.Export); i >= 0 {
			return r.devices[i].deliver(f)
		}
	}
	return nil
}

// finishSync answers the agent when the notifications so far have taken effect.
func (r *relay) finishSync(answer control.Message) {
	var done queue
	for _, d := range r.devices {
		if !d.ordered.idle() {
			done.add(d.mark())
		}
	}
	r.tell(&done, answer)
}

func (r *relay) find(export fileshare.ExportID) int {
	return slices.IndexFunc(r.devices, func(d *device) bool { return d.export == export })
}
