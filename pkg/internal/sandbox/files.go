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

	"github.com/csbx/csbx/pkg/internal/disk"
	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// share hands the file server the root and the binds, and names them in the request.
func (p *Pending) share(ctx context.Context, files *fileserver.Client, request *protocol.CreateRequest) (root fileserver.Shared, err error) {
	wanted := p.placement.Plan
	if request.Disks, err = p.furnishVolumes(); err != nil {
		return root, err
	}
	p.prepareMirror()
	request.Binds, request.Below = map[int]fileshare.Mount{}, map[fileshare.ExportID][]fileshare.Submount{}
	add := func(export fileserver.Export) (fileserver.Shared, error) {
		export.Owner = string(p.entry.ProcessID)
		shared, err := files.Add(ctx, export)
		if err != nil || len(shared.Below)+len(shared.Hidden) == 0 {
			return shared, err
		}
		if len(shared.Hidden) > 0 {
			p.Note(fmt.Sprintf("these mounts below %s show as empty: %s", export.Source, strings.Join(shared.Hidden, ", ")))
		}
		request.Below[shared.ID] = shared.Below
		return shared, nil
	}
	budget := budgetOf(wanted.Disk)
	top := fileserver.Export{Source: wanted.Root, Path: "/", Name: "root", Root: true, Recursive: true, ReadOnly: wanted.ReadOnlyRoot}
	if !top.ReadOnly {
		top.Budget = budget
	}
	if root, err = add(top); err != nil {
		return root, err
	}
	request.Root = root.Mount
	p.mirrorRoot(root)
	layers := map[string]int{}
	for _, i := range slices.Sorted(maps.Keys(wanted.Shares)) {
		// Engines vary the order of mounts, but not of those on one path.
		share, path := wanted.Shares[i], filepath.Join("/", wanted.Guest.Mounts[i].Destination)
		layers[path]++
		bind, err := add(fileserver.Export{
			Source: share.Source, Path: path, Name: strconv.Itoa(layers[path]) + path,
			Recursive: share.Recursive, ReadOnly: share.ReadOnly, Budget: budget, NoSetuid: wanted.NoSetuid, Public: share.Public,
		})
		if err != nil {
			return root, err
		}
		request.Binds[i] = bind.Mount
		p.mirrorBind(i, bind)
	}
	return root, nil
}

// budgetOf returns nil for a container that has no disk, and so no bounds.
func budgetOf(limits *vmm.Disk) *fileserver.Budget {
	if limits == nil {
		return nil
	}
	return &fileserver.Budget{Bytes: limits.Bytes, BytesPerSecond: limits.BytesPerSecond, IOPS: limits.IOPS}
}

// furnishVolumes gives an image to each volume that is to hold a real file
// system, and returns those that have one.
func (p *Pending) furnishVolumes() (disks []int, err error) {
	wanted := p.placement.Plan
	for _, i := range wanted.Volumes {
		source, destination := wanted.Shares[i].Source, wanted.Guest.Mounts[i].Destination
		switch err := disk.Furnish(source); {
		case errors.Is(err, disk.ErrUnsuitable):
			p.Note(fmt.Sprintf("the volume %s gets no file system of its own for %s: %v", source, destination, err))
		case err != nil:
			return nil, fmt.Errorf("make a file system for %s in the volume %s: %w", destination, source, err)
		default:
			disks = append(disks, i)
		}
	}
	return disks, nil
}
