package overlay

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// Layers is a folder of a container, in the three parts of its overlay.
type Layers struct {
	lower, upper, merged part
	// covered are the mount points in it, which were not the workload's doing.
	covered map[string]bool
}

// part is a folder below the top of a layer. Only the top is out of a workload's reach.
type part struct{ top, folder string }

// open follows no link. It returns nil if the part has no such file.
func (p part) open(name string) (*os.File, error) {
	top, err := transfer.Root{}.Open(p.top)
	if err != nil {
		return nil, err
	}
	defer top.Close()
	file, err := transfer.Beneath(top).Open(filepath.Join(".", p.folder, name))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil, nil
	}
	return file, err
}

func (p part) has(name string) (bool, error) {
	file, err := p.open(name)
	file.Close()
	return file != nil, err
}

// each visits what a folder holds, if it is one.
func (p part) each(folder string, visit func(name string) error) error {
	file, err := p.open(folder)
	if file == nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.IsDir() {
		return err
	}
	return transfer.EachName(file, func(name string) error { return visit(filepath.Join(folder, name)) })
}

func mountsOf(pid int) ([]*mountinfo.Info, error) {
	table, err := os.Open(proc.Path(pid, "mountinfo"))
	if err != nil {
		return nil, err
	}
	defer table.Close()
	return mountinfo.GetMountsFromReader(table, nil)
}

// LayersAt returns a directory of a process's, which must be on an overlay.
func LayersAt(pid int, folder string) (*Layers, error) {
	mounts, err := mountsOf(pid)
	if err != nil {
		return nil, err
	}
	if l := layersAt(mounts, folder); l != nil {
		return l, nil
	}
	return nil, fmt.Errorf("%s is a volume, whose changes are on the host already", folder)
}

// layersAt returns nil unless one of the agent's overlays is mounted at or above folder.
func layersAt(mounts []*mountinfo.Info, folder string) *Layers {
	l, top := &Layers{covered: map[string]bool{}}, &mountinfo.Info{}
	for _, m := range mounts {
		if _, holds := below(m.Mountpoint, folder); holds && len(m.Mountpoint) >= len(top.Mountpoint) {
			top = m
		} else if name, inside := below(folder, m.Mountpoint); inside {
			l.covered[name] = true
		}
	}
	options := map[string]string{}
	for option := range strings.SplitSeq(top.VFSOptions, ",") {
		key, value, _ := strings.Cut(option, "=")
		options[key] = value
	}
	upper := options["upperdir"]
	if _, ours := below(ScratchDir, upper); !ours {
		return nil
	}
	name, _ := below(top.Mountpoint, folder)
	name = filepath.Join(top.Root, name)
	l.lower, l.upper, l.merged = part{options["lowerdir"], name}, part{upper, name}, part{Overlay(filepath.Dir(upper)).Merged(), name}
	return l
}

func below(dir, path string) (string, bool) {
	name, err := filepath.Rel(dir, path)
	return name, err == nil && filepath.IsLocal(name)
}

// ChangeVisitor takes a file of the merged part, or nil for one that was removed.
type ChangeVisitor func(name string, file *os.File) error

// Walk visits all that was made, changed or removed, each folder before its files.
func (l *Layers) Walk(visit ChangeVisitor) error { return l.walkFolder(".", false, visit) }

// walkFolder looks only at the names in the upper part, unless the folder or one
// above it has taken another's place. What a renamed folder held has stayed in
// the lower part, and nothing marks the files that a replaced one had.
func (l *Layers) walkFolder(folder string, replaced bool, visit ChangeVisitor) error {
	names := l.upper
	if replaced = replaced || l.isReplaced(folder); replaced {
		names = l.merged
	}
	err := names.each(folder, func(name string) error {
		if l.covered[name] {
			return nil
		}
		file, err := l.merged.open(name)
		if err != nil {
			return err
		} else if file == nil {
			return visit(name, nil)
		}
		info, err := file.Stat()
		if err == nil {
			err = visit(name, file)
		}
		if file.Close(); err != nil || !info.IsDir() {
			return err
		}
		return l.walkFolder(name, replaced, visit)
	})
	if err != nil || !replaced {
		return err
	}
	return l.lower.each(folder, func(name string) error {
		if there, err := l.merged.has(name); there || err != nil {
			return err
		}
		return visit(name, nil)
	})
}

func (l *Layers) isReplaced(folder string) bool {
	file, _ := l.upper.open(folder) // Listing it meets the same failure.
	if file == nil {
		return false
	}
	defer file.Close()
	for _, mark := range []string{"trusted.overlay.redirect", "trusted.overlay.opaque"} {
		if _, err := unix.Getxattr("/proc/self/fd/"+strconv.Itoa(int(file.Fd())), mark, nil); err == nil {
			return true
		}
	}
	return false
}
