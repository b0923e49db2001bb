package checkpoint

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// RootID tells a container's root from every other, even from a later one at its path.
type RootID struct {
	Ino  uint64 `json:"ino"`
	Born int64  `json:"born"`
}

// written is a file that a container has made, changed or removed in a root on the host.
// The checkpoint has only this record of it.
type written struct {
	// Path starts at the root, and need not be UTF-8.
	Path    []byte      `json:"path"`
	Type    fs.FileMode `json:"type,omitempty"`
	Removed bool        `json:"removed,omitempty"`
	// Modified and Changed are in seconds. A directory has them only if it replaced another.
	Size     int64 `json:"size,omitempty"`
	Modified int64 `json:"modified,omitempty"`
	Changed  int64 `json:"changed,omitempty"`
}

// layerOf returns the directory that takes a root's writes: an overlay's upper one, or else
// the root itself.
func layerOf(root string) (dir string, isUpper bool, id RootID, err error) {
	if dir, err = filepath.EvalSymlinks(root); err != nil {
		return "", false, id, err
	}
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != dir, false })
	if n := len(mounts); n > 0 && mounts[n-1].FSType == "overlay" && mounts[n-1].Root == "/" {
		for option := range strings.SplitSeq(mounts[n-1].VFSOptions, ",") {
			// It is as its mounter wrote it, so it may lead nowhere from here.
			if upper, ok := strings.CutPrefix(option, "upperdir="); ok && filepath.IsAbs(upper) && unix.Access(upper, unix.F_OK) == nil {
				dir, isUpper = upper+"/", true
			}
		}
	}
	var stat unix.Statx_t
	if err == nil {
		err = unix.Statx(unix.AT_FDCWD, dir, 0, unix.STATX_INO|unix.STATX_BTIME, &stat)
	}
	return dir, isUpper, RootID{Ino: stat.Ino, Born: stat.Btime.Sec*1e9 + int64(stat.Btime.Nsec)}, err
}

// InheritedFile lies in a clone's state directory, and is the part [Written] of the checkpoint that it came from.
const InheritedFile = "inherited"

// ListWritten writes the part [Written] for a frozen container, which was created at since.
// inherited is the path of its [InheritedFile], which need not exist.
func ListWritten(ctx context.Context, to io.Writer, root string, since time.Time, inherited string) (RootID, error) {
	dir, isUpper, id, err := layerOf(root)
	if err != nil {
		return id, fmt.Errorf("look at the container's root: %w", err)
	}
	var top unix.Stat_t
	if err := unix.Stat(dir, &top); err != nil {
		return id, &os.PathError{Op: "stat", Path: dir, Err: err}
	}
	out := bufio.NewWriter(to)
	list, own := json.NewEncoder(out), map[string]bool{}
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = entry.Info()
		}
		if err != nil || path == dir {
			return context.Cause(ctx) // A path that is too long hides only what is below one that is listed.
		}
		stat := info.Sys().(*syscall.Stat_t)
		name, _ := filepath.Rel(dir, path) // It is below dir.
		file := written{Path: []byte(name), Type: info.Mode().Type(), Size: stat.Size, Modified: stat.Mtim.Sec, Changed: stat.Ctim.Sec}
		switch {
		case info.IsDir() && stat.Dev != top.Dev:
			return fs.SkipDir
		case !isUpper && time.Unix(stat.Ctim.Unix()).Before(since):
			return nil
		case isUpper && file.Type&fs.ModeCharDevice != 0 && stat.Rdev == 0:
			file.Removed = true
		case info.IsDir() && (!isUpper || !isOpaque(path)):
			file = written{Path: file.Path, Type: fs.ModeDir}
		case file.Type&^(fs.ModeDir|fs.ModeSymlink) != 0:
			return nil // Engines leave some of the special files out of an image.
		}
		own[name] = file.Changed != 0
		return errors.Join(list.Encode(file), context.Cause(ctx))
	})
	if err == nil {
		err = listInherited(list, root, inherited, own)
	}
	return id, errors.Join(err, out.Flush())
}

// listInherited adds the changes that a clone's root came with, and still has: to the clone
// they are a part of its image. own has the paths that are listed, and whether with their times.
func listInherited(list *json.Encoder, root, inherited string, own map[string]bool) error {
	from, err := os.Open(inherited)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer from.Close()
	dir, err := os.OpenRoot(root)
	if err != nil {
		return err
	}
	defer dir.Close()
	for files := json.NewDecoder(from); err == nil && files.More(); {
		var file written
		if err = files.Decode(&file); err != nil {
			break
		}
		// A directory that is listed without times may yet have replaced another in the first container.
		if timed, listed := own[string(file.Path)]; (!listed || !timed && file.Changed != 0) && file.isIn(dir) {
			err = list.Encode(file)
		}
	}
	return err
}

func isOpaque(dir string) bool {
	value := []byte{0}
	_, err := unix.Lgetxattr(dir, "trusted.overlay.opaque", value)
	return err == nil && value[0] == 'y'
}

// CheckRoot refuses another root than the saved container's, unless it has what that
// container wrote. list is the part [Written]. A restore makes the mount points itself.
func (i *Image) CheckRoot(root string, list io.Reader, mountPoints []string) error {
	if _, _, id, err := layerOf(root); err != nil || id == i.Root {
		return err
	}
	dir, err := os.OpenRoot(root)
	if err != nil {
		return err
	}
	defer dir.Close()
	var lacking, example = 0, ""
	for files := json.NewDecoder(list); files.More(); {
		var file written
		if err := files.Decode(&file); err != nil {
			return i.refuse(errDamaged)
		}
		path := "/" + string(file.Path)
		leadsToMount := func(point string) bool { return strings.HasPrefix(filepath.Join("/", point)+"/", path+"/") }
		if !slices.ContainsFunc(mountPoints, leadsToMount) && !file.isIn(dir) {
			if lacking++; example == "" || strings.HasPrefix(path, example+"/") {
				example = path
			}
		}
	}
	if lacking == 0 {
		return nil
	}
	return fmt.Errorf("this root lacks %d of the changes that the saved container made to its own, such as to \"%s\"; "+
		"with Docker, create the container from the image that `docker commit` makes of the saved one; with ctr, give --rw to checkpoint and to restore; "+
		"otherwise copy the root", lacking, protocol.Printable(example, 200))
}

// isIn passes a copy, and whatever was written later, but not an image's own file.
func (w written) isIn(root *os.Root) bool {
	// Archives round times to seconds, one way or the other.
	const slack = 1
	info, err := root.Lstat(string(w.Path))
	switch {
	case err != nil:
		return w.Removed
	case w.Changed == 0:
		return info.Mode().Type() == w.Type
	case info.ModTime().Unix() >= w.Changed-slack:
		return true
	}
	apart := info.ModTime().Unix() - w.Modified
	return !w.Removed && info.Mode().Type() == w.Type && max(apart, -apart) <= slack && (info.IsDir() || info.Size() == w.Size)
}
