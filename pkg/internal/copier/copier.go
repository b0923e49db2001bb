// Package copier is the confined process that decodes the files that a guest
// sends. Its parent moves the stream's bytes to it, and reads none of them.
//
// Each step of a [transfer.Decoder] is a process, since each needs other rights:
// none for the first message, one descriptor for a file, and a root for a folder.
package copier

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/confine"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

const (
	programName = "csbx-copy"
	// targetFD is the file or folder that a process writes to. Its stdin is the
	// stream, and its stdout takes a [result].
	targetFD = 3

	// cleanUpPatience is how long a process has to end after a cancellation.
	cleanUpPatience = 10 * time.Second
	maxTextLength   = 16 << 10
)

type step string

const (
	stepFirst   step = "first"
	stepContent step = "content"
	stepFolder  step = "folder"
	stepEnd     step = "end"
	// stepGuard reads no stream. It removes a draft when its stdin ends.
	stepGuard step = "guard"
)

// order is a process's argument.
type order struct {
	Step step
	User int
	// Owner is who it acts as in a folder. With Override, that has parts which
	// the owner may not change.
	Owner    confine.IDs  `json:",omitzero"`
	Override bool         `json:",omitempty"`
	Size     int64        `json:",omitempty"`
	Job      transfer.Job `json:",omitzero"`
	Draft    string       `json:",omitempty"`
}

type result struct {
	First   protocol.Change `json:",omitzero"`
	LeftOut string          `json:",omitempty"`
	Failure protocol.Error  `json:",omitzero"`
}

// Decoder is a [transfer.Decoder] whose steps are confined processes. The program
// must begin with [RunIfCopier].
type Decoder struct {
	ctx  context.Context
	user int
	// pipe has the stream. It lets no process answer the guest, and ends if this
	// process dies, upon which the others clean up and exit.
	pipe *os.File
	// broken is why the stream could not be read, if it could not.
	broken atomic.Pointer[error]
}

// NewDecoder starts to read a stream, which the caller closes after the decoder,
// or when ctx ends. user is a uid and gid that own no file.
func NewDecoder(ctx context.Context, stream io.Reader, user int) (*Decoder, error) {
	pipe, feed, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	d := &Decoder{ctx: ctx, user: user, pipe: pipe}
	go func() {
		defer feed.Close()
		if _, err := io.Copy(feed, stream); err != nil {
			d.broken.Store(&err)
		}
	}()
	return d, nil
}

// Close drops the rest of the stream.
func (d *Decoder) Close() { d.pipe.Close() }

// First implements [transfer.Decoder].
func (d *Decoder) First() (protocol.Change, error) {
	got, err := d.run(order{Step: stepFirst}, nil)
	return got.First, err
}

// Content implements [transfer.Decoder].
func (d *Decoder) Content(file *os.File, size int64) error {
	_, err := d.run(order{Step: stepContent, Size: size}, file)
	return err
}

// Rest implements [transfer.Decoder].
func (d *Decoder) Rest(folder *os.File, job transfer.Job) (leftOut string, err error) {
	wanted := order{Step: stepEnd, Job: job}
	if folder != nil {
		wanted.Step, wanted.Owner = stepFolder, confine.IDs{UID: job.Rules.UID, GID: job.Rules.GID}
		wanted.Override = !isAllOwnedBy(folder, wanted.Owner.UID)
	}
	got, err := d.run(wanted, folder)
	return protocol.Printable(got.LeftOut, maxTextLength), err
}

// Guard implements [transfer.Decoder].
func (d *Decoder) Guard(dir *os.File, draft string) (release func(), err error) {
	cmd, err := d.command(context.Background(), order{Step: stepGuard, Draft: draft, Override: true}, dir)
	if err == nil {
		_, err = cmd.StdinPipe()
	}
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", programName, err)
	}
	return func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // It says that it was killed.
	}, nil
}

func (d *Decoder) command(ctx context.Context, wanted order, target *os.File) (*exec.Cmd, error) {
	wanted.User = d.user
	encoded, err := json.Marshal(wanted)
	cmd := exec.CommandContext(ctx, "/proc/self/exe")
	cmd.Args, cmd.Dir = []string{programName, string(encoded)}, "/"
	// With these, neither Go nor the C library opens a file of its own accord.
	cmd.Env = []string{"GOMAXPROCS=1", "MALLOC_ARENA_MAX=1", "GODEBUG=containermaxprocs=0", "TZ="}
	if target != nil {
		cmd.ExtraFiles = []*os.File{target}
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		// In a session of its own, it outlives a signal to the whole process group.
		// It keeps the caller's mounts, so that the kernel lets it replace no mount point.
		Setsid: true, Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
	}
	cmd.Cancel, cmd.WaitDelay = nil, cleanUpPatience
	return cmd, err
}

// run takes all that the process says for the guest's word.
func (d *Decoder) run(wanted order, target *os.File) (got result, err error) {
	cmd, err := d.command(d.ctx, wanted, target)
	if err != nil {
		return got, err
	}
	var output, lastWords boundedBuffer
	cmd.Stdin, cmd.Stdout, cmd.Stderr = d.pipe, &output, &lastWords
	if err := cmd.Run(); err != nil {
		return got, fmt.Errorf("%s failed (%w): %s", programName, err, protocol.Printable(lastWords.kept.String(), protocol.MaxWarningLength))
	}
	if got, err = protocol.Read[result](&output.kept); err != nil || got.Failure.Message == "" {
		return got, err
	}
	if broken := d.broken.Load(); broken != nil {
		return got, *broken
	}
	got.Failure.Message = protocol.Printable(got.Failure.Message, maxTextLength)
	return got, got.Failure
}

// boundedBuffer drops what no message could hold.
type boundedBuffer struct{ kept bytes.Buffer }

func (b *boundedBuffer) Write(data []byte) (int, error) {
	b.kept.Write(data[:min(len(data), 2*protocol.MaxMessageSize-b.kept.Len())])
	return len(data), nil
}

// isAllOwnedBy reports whether a user can write in a folder and in each below it
// by owning them. It does not search a large tree, and says no.
func isAllOwnedBy(folder *os.File, uid int) bool {
	const maxEntries = 20000
	entries, tree := 0, os.DirFS(fmt.Sprintf("/proc/self/fd/%d", folder.Fd()))
	return fs.WalkDir(tree, ".", func(_ string, entry fs.DirEntry, err error) error {
		if entries++; err != nil || entries > maxEntries {
			return cmp.Or(err, errors.ErrUnsupported)
		} else if !entry.IsDir() {
			return nil
		}
		info, err := entry.Info()
		if err == nil && (int(info.Sys().(*syscall.Stat_t).Uid) != uid || info.Mode()&0o700 != 0o700) {
			err = fs.ErrPermission
		}
		return err
	}) == nil
}
