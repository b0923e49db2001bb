package container

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/hostbundle"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// GuestProcess is a process, with the ids that it has in its container. Its text
// is safe to print.
type GuestProcess struct {
	PID int `json:"pid"`
	// Parent is 0 for one outside of the container.
	Parent int `json:"ppid"`
	UID    int `json:"uid"`
	// State is the kernel's letter, such as R or S.
	State         string   `json:"state"`
	CPUSeconds    float64  `json:"cpuSeconds"`
	ResidentBytes int64    `json:"rssBytes"`
	Args          []string `json:"args"`
}

// GuestProcesses returns the container's processes in the guest, by pid.
func (c *Container) GuestProcesses(ctx context.Context) ([]GuestProcess, error) {
	if err := c.requireGuest(); err != nil {
		return nil, err
	}
	listed, err := c.member.Processes(ctx)
	if err != nil {
		return nil, err
	}
	return processesOf(listed)
}

func processesOf(listed []protocol.GuestProcess) ([]GuestProcess, error) {
	// An argument takes 16 bytes here, and may take one in the list.
	const maxArgs = protocol.MaxListSize / 16
	processes, args := make([]GuestProcess, len(listed)), 0
	for i, p := range listed {
		words := strings.Split(string(p.Command[:min(len(p.Command), protocol.MaxCommandLength)]), "\x00")
		if args += len(words); args > maxArgs {
			return nil, fmt.Errorf("the guest's processes have over %d arguments", maxArgs)
		}
		for j, word := range words {
			words[j] = protocol.Printable(word, protocol.MaxCommandLength)
		}
		processes[i] = GuestProcess{
			PID: p.PID, Parent: p.Parent, UID: p.UID, State: protocol.Printable(p.State, 1),
			CPUSeconds: p.CPUTime.Seconds(), ResidentBytes: p.ResidentBytes, Args: words,
		}
	}
	slices.SortFunc(processes, func(a, b GuestProcess) int { return a.PID - b.PID })
	return processes, nil
}

// Difference is a line of `docker diff`. Its path is safe to print.
type Difference struct {
	Kind protocol.DifferenceKind `json:"kind"`
	Path string                  `json:"path"`
}

// Diff returns what the container has added, changed and deleted in its overlay,
// by path. It fails for one with no overlay: it has no profile, or writes to an engine's layer.
func (c *Container) Diff(ctx context.Context) ([]Difference, error) {
	if err := c.requireGuest(); err != nil {
		return nil, err
	}
	listed, err := c.member.Differences(ctx)
	if err != nil {
		return nil, err
	}
	return differencesOf(listed)
}

func differencesOf(listed []protocol.Difference) ([]Difference, error) {
	kinds := map[string]protocol.DifferenceKind{}
	for _, d := range listed {
		name := string(d.Path)
		if d.Kind != protocol.Added && d.Kind != protocol.Changed && d.Kind != protocol.Deleted || !path.IsAbs(name) {
			return nil, errors.New("the guest's list of differences is malformed")
		}
		kinds[name] = d.Kind
	}
	differences := make([]Difference, 0, len(kinds))
	for _, name := range slices.Sorted(maps.Keys(kinds)) {
		differences = append(differences, Difference{Kind: kinds[name], Path: protocol.Printable(name, unix.PathMax)})
	}
	return differences, nil
}

// CopyOptions are for [Container.CopyOut] and [Container.CopyIn].
type CopyOptions struct {
	// FollowLink copies what the source leads to, if it is a link.
	FollowLink bool
	// MaxBytes bounds what CopyOut writes. Zero is half of the room on that disk.
	MaxBytes int64
}

// CopyOut copies a file or directory of the container to the host, by the rules of
// `docker cp`. Whatever the guest sends, it writes only at dest. The copy belongs
// to the user who called sudo. It names the files that cannot be copied.
func (c *Container) CopyOut(ctx context.Context, source, dest string, options CopyOptions) (leftOut string, err error) {
	if err := c.requireGuest(); err != nil {
		return "", err
	}
	owner := hostbundle.InvokingUser()
	rules := transfer.Rules{Fidelity: transfer.Faithful, UID: int(owner.UID), GID: int(owner.GID), Limit: options.MaxBytes, LimitOrigin: "--max-size"}
	if options.MaxBytes == 0 {
		rules.LimitOrigin = "half of the free space on that disk; set another with --max-size"
	}
	return c.member.CopyOut(ctx, source, dest, options.FollowLink, rules)
}

// CopyIn is [Container.CopyOut] the other way. The copy belongs to the container's root.
func (c *Container) CopyIn(ctx context.Context, source, dest string, options CopyOptions) (leftOut string, err error) {
	if err := c.requireGuest(); err != nil {
		return "", err
	}
	return c.member.CopyIn(ctx, source, dest, options.FollowLink)
}

// CopyChanges copies what a container with an overlay makes or changes in source to the
// directory that open returns. It comes before [Container.Start], and the copy is made
// when the command has ended, before its status comes. Then wait names the files left out.
func (c *Container) CopyChanges(ctx context.Context, source string, open func() (*os.File, transfer.Rules, error)) (wait func() (transfer.LeftOut, error), err error) {
	return c.member.CopyChanges(ctx, source, open)
}

// requireGuest passes a container that is created, running or paused.
func (c *Container) requireGuest() error {
	if status := c.entry.CurrentStatus(); status == specs.StateStopped || status == specs.StateCreating {
		return fmt.Errorf("%w: it is %s, and has no guest to inspect", ErrNotRunning, status)
	}
	return nil
}
