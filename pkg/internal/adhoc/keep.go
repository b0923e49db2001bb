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

// OpenKeepDir opens the folder for kept files, which it makes if it is missing.
// By its rules, all that is made belongs to owner, and takes at most limit bytes.
func OpenKeepDir(path string, owner specs.User, limit int64) (dir *os.File, rules transfer.Rules, err error) {
	if err = makeFolders(filepath.Clean(path), owner); err == nil {
		dir, err = os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	}
	return dir, transfer.Rules{
		Fidelity: transfer.Inert, UID: int(owner.UID), GID: int(owner.GID), Limit: limit, LimitOrigin: "the profile's disk.size",
	}, err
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
