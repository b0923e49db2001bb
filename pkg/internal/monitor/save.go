package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// guestPatience bounds each step of a checkpoint that is the guest's.
const guestPatience = 3 * time.Minute

// serveSave is the monitor's side of [Saving]. The monitor does all that the
// container could not do without, so the subcommand can die at any moment.
func (m *monitor) serveSave(conn *net.UnixConn) {
	// A subcommand that is gone gets no answers, and gives no further orders.
	answer := func(err error) { _ = protocol.Write(conn, resultOf(err)) }
	files, err := helper.ReceiveFiles(conn)
	if err != nil {
		return
	}
	saver, err := m.vm.Saver(files)
	if err != nil {
		answer(err)
		return
	}
	defer saver.Close()
	resumeStreams, err := m.streams.quiesce()
	if err != nil {
		answer(err)
		return
	}
	usage, err := m.detach()
	if answer(err); err != nil {
		resumeStreams()
		return
	}

	next, _ := protocol.Read[order](conn)
	stopped, releaseStdio := next == orderSnapshot, func() {}
	if stopped {
		releaseStdio = m.snapshot(conn, saver)
		next, _ = protocol.Read[order](conn)
	}
	if next == orderStop {
		// Neither the guest nor stdio is to go on, or output would come twice.
		usage.Status, usage.Signal = 128+int(unix.SIGKILL), int(unix.SIGKILL)
		m.saved <- usage
		return
	}
	releaseStdio()
	if err = m.attach(saver, stopped); err != nil {
		m.lose(fmt.Errorf("go on after a checkpoint: %w", err))
	}
	resumeStreams()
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

// snapshot stops the VM and stdio, and hands over what they hold.
func (m *monitor) snapshot(conn *net.UnixConn, saver vmm.Saver) (releaseStdio func()) {
	left := m.wallClock.stop()
	// This takes as long as the disk does, and the guest has no say in it.
	snapshot, err := saver.Save(context.Background())
	logrus.Debug("phase: guest saved")
	var backlog standin.Backlog
	if err == nil {
		// Until now, a reader that keeps up has been getting the last of the output.
		backlog, releaseStdio, err = m.standIn.Hold()
	}
	// If the subcommand is gone, the next read says so.
	if err != nil {
		_ = protocol.Write(conn, snapshotResult{result: resultOf(err)})
		return func() {}
	}
	var encoded []byte
	if len(backlog) > 0 {
		encoded, _ = json.Marshal(backlog) // It has only strings and bytes.
	}
	files := []*os.File{snapshot.State, snapshot.Memory}
	if m.disk != nil {
		files = append(files, m.disk)
	}
	_ = protocol.Write(conn, snapshotResult{WallClock: left, BacklogSize: int64(len(encoded))})
	_, _ = conn.Write(encoded)
	_ = helper.SendFiles(conn, files...)
	return releaseStdio
}

// preloadStdio gives the stand-in the backlog of the checkpoint that is being restored.
func (m *monitor) preloadStdio() error {
	var backlog standin.Backlog
	encoded, err := os.ReadFile(filepath.Join(m.config.CheckpointDir, string(checkpoint.Stdio)))
	if err == nil {
		err = json.Unmarshal(encoded, &backlog)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read the checkpoint's stdio: %w", err)
	}
	m.standIn.Preload(backlog, m.committed)
	return nil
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
	if err := m.handshake(ctx, saver); err != nil {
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
