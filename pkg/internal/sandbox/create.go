package sandbox

import (
	"context"
	"errors"
	"fmt"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// GuestError is the guest's reason for not running a process, in runc's words.
type GuestError struct{ error }

func (e GuestError) Unwrap() error { return e.error }

// CreateInGuest shares the container's files, and has the agent set it up.
func (a *Arrival) CreateInGuest(ctx context.Context, attachment protocol.Attachment, noNewKeyring bool) error {
	wanted := a.place.plan
	vm, err := a.sandbox.vm()
	if err != nil {
		return err
	}
	if wanted.Guest.Linux.Resources, err = a.sandbox.guestResources(vm.Size); err != nil {
		return err
	}
	err = a.create(ctx, protocol.CreateRequest{
		Container: a.sandbox.ID(), Attachment: attachment, Spec: wanted.Guest, SharedMemory: wanted.SharedMemory,
		Joins: a.place.joins, NoNewKeyring: noNewKeyring, Confinement: wanted.Confinement,
	})
	return a.sandbox.explain(ctx, err)
}

func (a *Arrival) create(ctx context.Context, request protocol.CreateRequest) error {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	files, err := a.sandbox.dialFileServer(ctx)
	if err != nil {
		return err
	}
	defer files.Close()
	if err := a.share(ctx, files, &request); err != nil {
		return err
	}
	a.sandbox.log.Debug("phase: files exported")
	warnings, err := Call(ctx, a.sandbox, protocol.CreateWithWarnings, request)
	if err != nil {
		return GuestError{err}
	}
	a.sandbox.log.FromGuest(warnings)
	if a.place.plan.SealRoot {
		return files.Seal(ctx, request.Root.ID)
	}
	return nil
}

// share hands the file server the root and the binds, and names them in the request.
func (a *Arrival) share(ctx context.Context, files *fileserver.Client, request *protocol.CreateRequest) (err error) {
	wanted, owner := a.place.plan, string(a.sandbox.entry.ProcessID)
	root := fileserver.Export{Owner: owner, Source: wanted.Root, Root: true, Recursive: true, ReadOnly: wanted.ReadOnlyRoot}
	if request.Root, err = files.Add(ctx, root); err != nil {
		return fmt.Errorf("share the root %s: %w", root.Source, err)
	}
	var budget *fileserver.Budget
	if limit := wanted.WriteBudget; limit != nil {
		budget = &fileserver.Budget{Bytes: limit.Bytes, BytesPerSecond: limit.BytesPerSecond}
	}
	request.Binds = map[int]fileshare.Mount{}
	for i, share := range wanted.Shares {
		export := fileserver.Export{Owner: owner, Source: share.Source, Recursive: share.Recursive, ReadOnly: share.ReadOnly, Budget: budget}
		if request.Binds[i], err = files.Add(ctx, export); err != nil {
			return fmt.Errorf("share %s: %w", share.Source, err)
		}
	}
	return nil
}

// explain gives the stand-in's reason for a sandbox that could not be reached.
// The report that holds it is discarded with a container that was not created.
func (s *Sandbox) explain(ctx context.Context, err error) error {
	if unreachable := errors.Is(err, protocol.ErrNotRunning) || errors.Is(err, protocol.ErrNoAnswer); !unreachable || !s.Ended(ctx) {
		return err
	}
	if ended, err := report.Read(s.entry.ReportDir, s.entry.ID); err == nil && ended.Outcome == report.Lost {
		return errors.New(ended.Verdict)
	}
	return errors.New("the container's process on the host died; see the host's kernel log for an OOM kill")
}
