package monitor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// guestPatience bounds each step of a checkpoint that is the guest's.
const guestPatience = 3 * time.Minute

// serveSave is the monitor's side of [Saving]. The monitor does all that the
// container could not do without, so the verb can die at any moment.
func (m *monitor) serveSave(conn *net.UnixConn) {
	// A verb that is gone gets no answers, and gives no further orders.
	answer := func(err error) { _ = protocol.Write(conn, resultOf(err)) }
	kit, err := receiveFiles(conn)
	if err != nil {
		return
	}
	saver, err := m.vm.Saver(kit)
	if err != nil {
		answer(err)
		return
	}
	defer saver.Close()
	open, err := m.gate.close()
	if err != nil {
		answer(err)
		return
	}
	usage, err := m.detach()
	if answer(err); err != nil {
		open()
		return
	}

	next, _ := protocol.Read[order](conn)
	stopped := next == orderSnapshot
	if stopped {
		m.snapshot(conn, saver)
		next, _ = protocol.Read[order](conn)
	}
	if next == orderStop {
		// The guest is not to run again, or its output would come twice.
		usage.Status, usage.Signal = 128+int(unix.SIGKILL), int(unix.SIGKILL)
		m.standIn.Dismiss(usage)
		return
	}
	if err = m.attach(saver, stopped); err != nil {
		m.lose(fmt.Errorf("go on after a checkpoint: %w", err))
	}
	open()
	answer(err)
}

// detach leaves the guest waiting for a host. If the guest refuses, it runs on.
func (m *monitor) detach() (protocol.Exit, error) {
	ctx, cancel := context.WithTimeout(context.Background(), guestPatience)
	defer cancel()
	usage, err := callNow(ctx, m, protocol.Detach, protocol.Empty{})
	if _, refused := errors.AsType[protocol.Error](err); refused {
		return usage, err
	}
	if err == nil {
		err = m.hangUp()
	}
	if err != nil {
		m.lose(fmt.Errorf("detach the guest for a checkpoint: %w", err))
	}
	logrus.Debug("phase: guest detached")
	return usage, err
}

func (m *monitor) hangUp() error {
	old, deadline := m.link.Load(), time.Now().Add(guestPatience)
	defer old.port.Close()
	// Each of these waits for a guest that reads.
	if err := old.port.SetWriteDeadline(deadline); err != nil {
		return err
	}
	m.standIn.Suspend()
	if err := old.session.Close(); err != nil {
		return err
	}
	return protocol.HangUp(old.port, deadline)
}

func (m *monitor) snapshot(conn *net.UnixConn, saver vmm.Saver) {
	left := m.wallClock.stop()
	// This takes as long as the disk does, and the guest has no say in it.
	state, memory, err := saver.Save(context.Background())
	logrus.Debug("phase: guest saved")
	if protocol.Write(conn, snapshotResult{resultOf(err), left}) != nil || err != nil {
		return
	}
	files := []*os.File{state, memory}
	if m.disk != nil {
		files = append(files, m.disk)
	}
	_ = sendFiles(conn, files...) // If the verb is gone, the next read says so.
}

// attach is the same for a guest that has been saved and for one that has not.
func (m *monitor) attach(saver vmm.Saver, stopped bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), guestPatience)
	defer cancel()
	if stopped {
		m.wallClock.run()
		if err := saver.Resume(ctx); err != nil {
			return err
		}
	}
	if err := m.greet(ctx, saver); err != nil {
		return err
	}
	session := m.link.Load().session
	go m.serveGuest(session)
	if err := errors.Join(m.shareFiles(ctx, saver), m.standIn.Resume(session.Open)); err != nil {
		return err
	}
	_, err := callNow(ctx, m, protocol.Attach, protocol.AttachRequest{})
	return err
}
