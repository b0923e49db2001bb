package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// GuestError is the guest's reason for not running a process, in runc's words.
type GuestError struct{ error }

func (e GuestError) Unwrap() error { return e.error }

// CreateInGuest shares the container's files, and has the agent set it up or restore it.
func (a *Arrival) CreateInGuest(ctx context.Context, attachment protocol.Attachment, noNewKeyring bool) error {
	wanted := a.place.plan
	vm, err := a.sandbox.vm()
	if err != nil {
		return err
	}
	if wanted.Guest.Linux.Resources, err = a.sandbox.guestResources(vm.Size); err != nil {
		return err
	}
	watched := ctx
	if a.member != nil {
		// The guest would wait for a stand-in that was killed before it said a word.
		var stop context.CancelFunc
		watched, stop = a.member.Watch(ctx)
		defer stop()
	}
	err = a.create(watched, protocol.CreateRequest{
		Container: a.sandbox.ID(), Attachment: attachment, Spec: wanted.Guest, SharedMemory: wanted.SharedMemory,
		Joins: a.place.joins, NoNewKeyring: noNewKeyring, Confinement: wanted.Confinement, Limits: wanted.Limits,
	})
	if errors.Is(err, protocol.ErrNotRunning) || errors.Is(err, protocol.ErrNoAnswer) || err != nil && watched.Err() != nil {
		return a.sandbox.explain(ctx, err)
	}
	return err
}

func (a *Arrival) create(ctx context.Context, request protocol.CreateRequest) error {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	if err := a.sandbox.raiseKernelLimits(ctx); err != nil {
		return err
	}
	files, err := a.sandbox.dialFileServer(ctx)
	if err != nil {
		return err
	}
	defer files.Close()
	if a.place.image != nil {
		return a.restore(ctx, files, request)
	}
	root, err := a.share(ctx, files, &request)
	if err != nil {
		return err
	}
	a.sandbox.log.Debug("phase: files exported")
	warnings, err := Call(ctx, a.sandbox, protocol.Create, request)
	if err != nil {
		return GuestError{err}
	}
	a.sandbox.log.FromGuest(warnings)
	for i, socket := range a.place.plan.Sockets {
		if err := a.sandbox.forwardSocket(ctx, i, socket.Path); err != nil {
			return fmt.Errorf("forward the host socket %s: %w", socket.Path, err)
		}
	}
	if a.place.plan.SealRoot {
		return files.Seal(ctx, root)
	}
	return nil
}

// share hands the file server the root and the binds, and names them in the request.
func (a *Arrival) share(ctx context.Context, files *fileserver.Client, request *protocol.CreateRequest) (root fileserver.Shared, err error) {
	wanted := a.place.plan
	request.RootFlags, request.Rebinds = wanted.RootFlags, wanted.Rebinds
	if request.Disks, err = a.furnishVolumes(); err != nil {
		return root, err
	}
	for _, socket := range wanted.Sockets {
		request.Sockets = append(request.Sockets, socket.Socket)
	}
	request.Binds, request.Below = map[int]fileshare.Mount{}, map[fileshare.ExportID][]fileshare.Submount{}
	add := func(export fileserver.Export) (fileserver.Shared, error) {
		export.Owner = string(a.sandbox.entry.ProcessID)
		shared, err := files.Add(ctx, export)
		if err != nil || len(shared.Below)+len(shared.Hidden) == 0 {
			return shared, err
		}
		if len(shared.Hidden) > 0 {
			a.sandbox.Note(fmt.Sprintf("these mounts below %s show as empty: %s", export.Source, strings.Join(shared.Hidden, ", ")))
		}
		request.Below[shared.ID] = shared.Below
		return shared, nil
	}
	if root, err = add(fileserver.Export{Source: wanted.Root, Path: "/", Name: "root", Root: true, Recursive: true, ReadOnly: wanted.ReadOnlyRoot}); err != nil {
		return root, err
	}
	request.Root = root.Mount
	var budget *fileserver.Budget
	if limit := wanted.WriteBudget; limit != nil {
		budget = &fileserver.Budget{Bytes: limit.Bytes, BytesPerSecond: limit.BytesPerSecond}
	}
	layers := map[string]int{}
	for _, i := range slices.Sorted(maps.Keys(wanted.Shares)) {
		// Engines vary the order of mounts, but not of those on one path.
		share, path := wanted.Shares[i], filepath.Join("/", wanted.Guest.Mounts[i].Destination)
		layers[path]++
		bind, err := add(fileserver.Export{
			Source: share.Source, Path: path, Name: strconv.Itoa(layers[path]) + path,
			Recursive: share.Recursive, ReadOnly: share.ReadOnly, Budget: budget,
		})
		if err != nil {
			return root, err
		}
		request.Binds[i] = bind.Mount
	}
	return root, nil
}

// explain gives the stand-in's reason for a sandbox that could not be reached.
// The report that holds it is discarded with a container that was not created.
func (s *Sandbox) explain(ctx context.Context, err error) error {
	if !s.Ended(ctx) {
		return err
	}
	if ended, err := report.ReadDraft(s.ReportKey()); err == nil && ended.Outcome == report.Lost {
		return errors.New(ended.Verdict)
	}
	return errors.New("the container's process on the host died; see the host's kernel log for an OOM kill")
}
