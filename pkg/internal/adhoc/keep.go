package adhoc

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// NewKeeper returns a receiver for the folder, which it makes if it is missing.
// All that is made will belong to owner, and take at most limit bytes.
func NewKeeper(path string, owner specs.User, limit int64) (*transfer.Receiver, error) {
	if err := makeFolders(filepath.Clean(path), owner); err != nil {
		return nil, err
	}
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	return transfer.NewReceiver(dir, transfer.Rules{
		Fidelity: transfer.Inert, UID: int(owner.UID), GID: int(owner.GID), Limit: limit, LimitOrigin: "the profile's disk.size",
	}), nil
}

func makeFolders(path string, owner specs.User) error {
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return nil // Opening it tells whether it will do.
	}
	if err := makeFolders(filepath.Dir(path), owner); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o755); errors.Is(err, fs.ErrExist) {
		return nil // Another run was first.
	} else if err != nil {
		return err
	}
	return os.Lchown(path, int(owner.UID), int(owner.GID))
}
