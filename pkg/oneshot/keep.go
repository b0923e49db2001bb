package oneshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/internal/hostbundle"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// keep has the copy made when the command ends. Then wait tells how that went.
func (j Job) keep(ctx context.Context, created *container.Container) (wait func() error, err error) {
	failed := func(err error) error { return fmt.Errorf("keep %s in %s: %w", hostbundle.WorkDir, j.KeepDir, err) }
	confining, err := profile.Load(j.Options.Profile)
	if err != nil {
		return nil, failed(err)
	}
	copied, err := created.CopyChanges(ctx, hostbundle.WorkDir, func() (*os.File, transfer.Rules, error) {
		return openKeepDir(j.KeepDir, hostbundle.InvokingUser(), confining.Disk.Bytes)
	})
	if err != nil {
		return nil, failed(err)
	}
	return func() error {
		leftOut, err := copied()
		if leftOut.Metadata != "" {
			fmt.Fprintln(os.Stderr, "csbx-runtime: the metadata of a repository that was there is left alone, so these are not kept:", leftOut.Metadata)
		}
		if leftOut.Special != "" {
			fmt.Fprintln(os.Stderr, "csbx-runtime: special files, and links that lead out of the directory, are not kept:", leftOut.Special)
		}
		if err != nil {
			return failed(err)
		}
		return nil
	}, nil
}

// openKeepDir opens the directory for kept files, which it makes if it is missing. By
// its rules, all that is made belongs to owner, takes at most limit bytes, and is no
// metadata of a repository that was there.
func openKeepDir(path string, owner specs.User, limit int64) (dir *os.File, rules transfer.Rules, err error) {
	standing, err := makeDirs(filepath.Clean(path), owner)
	if err == nil {
		dir, err = os.OpenFile(filepath.Clean(path), os.O_RDONLY|unix.O_DIRECTORY, 0)
	}
	return dir, transfer.Rules{
		Fidelity: transfer.Inert, UID: int(owner.UID), GID: int(owner.GID), Limit: limit, LimitOrigin: "the profile's disk.size",
		SpareRepositories: &standing,
	}, err
}

// makeDirs returns the directory's standing. A new one is no part of a repository.
func makeDirs(path string, owner specs.User) (transfer.Standing, error) {
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return standingOf(path)
	}
	if _, err := makeDirs(filepath.Dir(path), owner); err != nil {
		return transfer.Outside, err
	}
	if err := os.Mkdir(path, 0o755); errors.Is(err, fs.ErrExist) {
		return standingOf(path) // Another run was first.
	} else if err != nil {
		return transfer.Outside, err
	}
	return transfer.Outside, os.Lchown(path, int(owner.UID), int(owner.GID))
}

func standingOf(path string) (transfer.Standing, error) {
	dir, err := os.OpenFile(path, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return transfer.Outside, err
	}
	defer dir.Close()
	standing, err := transfer.StandingOf(dir)
	if err == nil && standing == transfer.Metadata {
		err = errors.New("that is a repository's metadata, which is never changed; name another directory")
	}
	return standing, err
}
