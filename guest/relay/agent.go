package main

import (
	"encoding/binary"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// obey carries out one message from the agent.
func (r *relay) obey() error {
	m, fd, err := control.Receive(r.agent)
	if err != nil {
		return fmt.Errorf("read from the agent: %w", err)
	}
	switch m.Op {
	case control.Attach:
		r.stream, r.detached = fd, false
		for _, d := range r.devices {
			clear(d.forecasts[:])
		}
		r.backlog, r.deferred = append(r.backlog, r.deferred...), nil
		return unix.SetNonblock(fd, true)
	case control.Mount:
		r.devices = append(r.devices, newDevice(m.Export, fd))
		return unix.SetNonblock(fd, true)
	case control.KeepTime:
		r.keepTime = true
		return nil
	case control.Unmount:
		return r.remove(m.Export)
	case control.Sync:
		return r.barrier(fileshare.KindSync, m.Call)
	case control.Flush:
		for _, d := range slices.Clone(r.devices) {
			for more := true; more; {
				if more, err = r.forward(d); err != nil {
					return err
				}
			}
		}
		return r.barrier(fileshare.KindFlush, m.Call)
	case control.Detach:
		err := r.barrier(fileshare.KindDetach, m.Call)
		r.detached = true
		return err
	}
	return fmt.Errorf("unknown message %d from the agent", m.Op)
}

func (r *relay) remove(export fileshare.ExportID) error {
	i := r.find(export)
	if i < 0 {
		return nil
	}
	d := r.devices[i]
	r.devices = slices.Delete(r.devices, i, i+1)
	// Queued notifications still name the descriptor, so its number stays taken
	// until they are done. Its connection ends now: one of them may be waiting
	// for a request that will get no reply. A directory refuses their writes.
	placeholder, err := unix.Open("/", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("retire export %d: %w", export, err)
	}
	err = unix.Dup3(placeholder, d.fd, unix.O_CLOEXEC)
	_ = unix.Close(placeholder)
	if err != nil {
		return fmt.Errorf("retire export %d: %w", export, err)
	}
	d.ordered.add(func() { _ = unix.Close(d.fd) })
	return r.send(fileshare.Frame{Kind: fileshare.KindUnmounted, Export: export}.Append(nil))
}

func (r *relay) barrier(kind fileshare.Kind, call uint64) error {
	token := binary.LittleEndian.AppendUint64(nil, call)
	token = binary.LittleEndian.AppendUint64(token, r.writeBacks)
	return r.send(fileshare.Frame{Kind: kind, Payload: token}.Append(nil))
}

// echo turns a token that barrier sent into the answer for the agent.
func echo(op control.Op, token []byte) control.Message {
	return control.Message{Op: op, Call: binary.LittleEndian.Uint64(token), Value: binary.LittleEndian.Uint64(token[8:])}
}

// tell sends m after q's other jobs. If the agent is gone, the loop finds out.
func (r *relay) tell(q *queue, m control.Message) {
	q.add(func() { _ = control.Send(r.agent, m) })
}
