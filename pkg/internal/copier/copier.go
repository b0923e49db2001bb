// Package copier is the confined process that decodes the files that a guest
// sends. Its parent moves the stream's bytes to it, and reads none of them.
//
// Each step of a [transfer.Decoder] is a process, since each needs other rights:
// none for the first message, one descriptor for a file, and a root for a directory.
package copier

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

const (
	// cleanUpPatience is how long a process has to end after a cancellation.
	cleanUpPatience = 10 * time.Second
	maxTextLength   = 16 << 10
)

type step string

const (
	stepFirst     step = "first"
	stepContent   step = "content"
	stepDirectory step = "directory"
	stepEnd       step = "end"
)

// order configures a process that decodes.
type order struct {
	Step     step
	Identity helper.Identity
	Size     int64
	Job      transfer.Job
}

// draft configures the process that removes one.
type draft struct {
	Name string
	User int
}

type result struct {
	First   protocol.Change  `json:",omitzero"`
	LeftOut transfer.LeftOut `json:",omitzero"`
	Failure protocol.Error   `json:",omitzero"`
}

// Decoder is a [transfer.Decoder] whose steps are confined processes.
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
	got, err := d.run(fileProgram, order{Step: stepFirst}, nil)
	return got.First, err
}

// Content implements [transfer.Decoder].
func (d *Decoder) Content(file *os.File, size int64) error {
	_, err := d.run(fileProgram, order{Step: stepContent, Size: size}, file)
	return err
}

// Rest implements [transfer.Decoder].
func (d *Decoder) Rest(dir *os.File, job transfer.Job) (transfer.LeftOut, error) {
	program, wanted := fileProgram, order{Step: stepEnd, Job: job}
	if dir != nil {
		owner := helper.IDs{UID: job.Rules.UID, GID: job.Rules.GID}
		program, wanted.Step = directoryProgram, stepDirectory
		wanted.Identity = helper.Identity{Owner: owner, NoCapabilities: isAllOwnedBy(dir, owner.UID)}
	}
	got, err := d.run(program, wanted, dir)
	return transfer.LeftOut{
		Special: protocol.Printable(got.LeftOut.Special, maxTextLength), Metadata: protocol.Printable(got.LeftOut.Metadata, maxTextLength),
	}, err
}

// Guard implements [transfer.Decoder].
func (d *Decoder) Guard(dir *os.File, name string) (release func(), err error) {
	process, err := cleanupProgram.Start(helper.Options{}, draft{name, d.user}, helper.Files{helper.Target: {dir}})
	if err != nil {
		return nil, err
	}
	return process.Kill, nil
}

// run takes all that the process says for the guest's word.
func (d *Decoder) run(program helper.Program[order], wanted order, target *os.File) (result, error) {
	if d.ctx.Err() != nil {
		return result{}, context.Cause(d.ctx)
	}
	wanted.Identity.Sandbox = d.user
	process, err := program.Start(helper.Options{Args: []string{string(wanted.Step)}}, wanted, helper.Files{helper.Stream: {d.pipe}, helper.Target: {target}})
	if err != nil {
		return result{}, err
	}
	defer context.AfterFunc(d.ctx, func() { time.AfterFunc(cleanUpPatience, process.Kill) })()
	got, err := protocol.Read[result](process.Link)
	process.Close()
	if err := process.Wait(); err != nil {
		return result{}, fmt.Errorf("the process that writes the copy %w", err)
	}
	if err != nil || got.Failure.Message == "" {
		return got, err
	}
	if broken := d.broken.Load(); broken != nil {
		return got, *broken
	}
	got.Failure.Message = protocol.Printable(got.Failure.Message, maxTextLength)
	return got, got.Failure
}

// isAllOwnedBy reports whether a user can write in a directory and in each below it
// by owning them. It does not search a large tree, and says no.
func isAllOwnedBy(dir *os.File, uid int) bool {
	const maxEntries = 20000
	entries, tree := 0, os.DirFS(fmt.Sprintf("/proc/self/fd/%d", dir.Fd()))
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
