package monitor

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// order is a step of a checkpoint. No order at all is taken for orderResume.
type order string

const (
	orderSnapshot order = "snapshot"
	orderResume   order = "resume"
	orderStop     order = "stop"
)

type snapshotResult struct {
	result
	WallClock time.Duration `json:"wallClock,omitempty"`
	// BacklogSize counts the bytes that follow, ahead of the files.
	BacklogSize int64 `json:"backlogSize,omitempty"`
}

// Saving is one checkpoint, step by step. The container goes on by itself if the
// connection closes.
type Saving struct{ conn *net.UnixConn }

// NewSaving takes a connection to a monitor's socket.
func NewSaving(conn *net.UnixConn) Saving { return Saving{conn} }

// Begin freezes the container and detaches its guest. The files are from
// [vmm.Checkpointer.PrepareSave].
func (s Saving) Begin(files vmm.SaverFiles) error {
	if err := errors.Join(protocol.Write(s.conn, protocol.Header{Kind: streamSave}), helper.SendFiles(s.conn, files...)); err != nil {
		return err
	}
	return awaitResult(s.conn)
}

// Snapshot is a VM at rest. Its files hold until the saving ends.
type Snapshot struct {
	vmm.Snapshot
	// Disk is nil for a VM that has none.
	Disk *os.File
	// Backlog is the stdio that is on its way, encoded. It is empty if there is none.
	Backlog []byte
	// WallClock is what is left of the container's, or zero if it has none.
	WallClock time.Duration
}

// Close closes the files.
func (s Snapshot) Close() { vmm.SaverFiles{s.State, s.Memory, s.Disk}.Close() }

// Snapshot stops the VM.
func (s Saving) Snapshot() (Snapshot, error) {
	if err := protocol.Write(s.conn, orderSnapshot); err != nil {
		return Snapshot{}, err
	}
	result, err := protocol.Read[snapshotResult](s.conn)
	if err == nil {
		err = result.err()
	}
	var backlog bytes.Buffer
	if err == nil {
		_, err = io.CopyN(&backlog, s.conn, result.BacklogSize)
	}
	if err != nil {
		return Snapshot{}, err
	}
	files, err := helper.ReceiveFiles(s.conn)
	if len(files) < 2 || len(files) > 3 {
		vmm.SaverFiles(files).Close()
		return Snapshot{}, errors.Join(errors.New("the sandbox's monitor did not hand the snapshot over"), err)
	}
	files = append(files, nil)
	return Snapshot{
		Snapshot: vmm.Snapshot{State: files[0], Memory: files[1]},
		Disk:     files[2], Backlog: backlog.Bytes(), WallClock: result.WallClock,
	}, nil
}

// Resume returns when the container is as it was before.
func (s Saving) Resume() error {
	if err := protocol.Write(s.conn, orderResume); err != nil {
		return err
	}
	return awaitResult(s.conn)
}

// Stop has the monitor exit as if the container had been killed.
func (s Saving) Stop() error { return protocol.Write(s.conn, orderStop) }
