package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/sys/atomicwriter"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm/template"
)

// sourceFile lies beside the unpacked parts.
const sourceFile = "source"

// source is a checkpoint's file, as it was when its checksums were last found right.
type source struct {
	Path           string
	Dev, Ino       uint64
	Size, Modified int64
}

func sourceOf(path string, stat *unix.Stat_t) source {
	return source{Path: path, Dev: stat.Dev, Ino: stat.Ino, Size: stat.Size, Modified: stat.Ctim.Nano()}
}

func readSource(dir string) (s source, err error) {
	text, err := os.ReadFile(filepath.Join(dir, sourceFile))
	if err == nil {
		err = json.Unmarshal(text, &s)
	}
	return s, err
}

// Unpack returns a folder in store that holds the parts. All clones of one
// checkpoint share it, and so on Firecracker the memory that they leave alone.
// A file is read whole just once, unless it changes.
func (i *Image) Unpack(ctx context.Context, store string) (string, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(i.file.Fd()), &stat); err != nil {
		return "", err
	}
	this := sourceOf(i.file.Name(), &stat)
	note := func(dir string) error {
		text, _ := json.Marshal(this) // It has only numbers and a string.
		return atomicwriter.WriteFile(filepath.Join(dir, sourceFile), text, 0o600)
	}
	unpacked := template.Named(store, fmt.Sprintf("%x", i.digest))
	err := unpacked.Ensure(ctx, func(dir string) error {
		Sweep(store)
		if err := i.unpack(dir); err != nil {
			return err
		}
		return note(dir)
	})
	if err != nil {
		return "", err
	}
	if last, _ := readSource(unpacked.Dir()); last == this {
		return unpacked.Dir(), nil
	}
	if err := i.unpack(""); err != nil {
		return "", err
	}
	return unpacked.Dir(), note(unpacked.Dir())
}

// Sweep removes the unpacked copies whose checkpoint has been removed or replaced,
// since they hold its secrets. Clones that run from one keep its files open.
func Sweep(store string) {
	entries, _ := os.ReadDir(store) // Before the first restore there is none.
	for _, entry := range entries {
		dir := filepath.Join(store, entry.Name())
		last, err := readSource(dir)
		if err != nil {
			continue // It is a lock, or is being unpacked.
		}
		var stat unix.Stat_t
		if err := unix.Stat(last.Path, &stat); errors.Is(err, unix.ENOENT) || err == nil && sourceOf(last.Path, &stat) != last {
			_ = os.RemoveAll(dir) // The next sweep tries again.
		}
	}
}
