package fileserver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/mountpoint"
	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/internal/kernelfs"
)

// probePatience is how long a mount below a source may take to answer.
const probePatience = 5 * time.Second

// part is one of the host's mounts within a source.
type part struct {
	// path leads from the source to the mount point, and is empty for the source.
	path string
	// fd is the part's top, or -1 if it is hidden for a reason.
	fd     int
	reason error
	kind   uint16
	flags  int64 // as statfs gives them
	mount  uint64
	origin mountpoint.Location
	// upper is the upper directory of the overlay that it lies on, if any.
	upper string
	// covers lead from its top to the parts that are mounted on it.
	covers []string
}

// survey is a source, followed by the mounts below it, parents first.
type survey struct {
	parts []*part
	// table is the mountinfo file that a directory's mounts were read from.
	table *os.File
	// public leaves out the mounts that not every user can reach.
	public bool
}

func (s *survey) close() {
	for _, p := range s.parts {
		closeAll(p.fd)
	}
	if s.table != nil {
		_ = s.table.Close()
	}
}

// read looks at the source in the calling thread's mount namespace.
func (s *survey) read(e Export) error {
	fd, err := unix.OpenTree(unix.AT_FDCWD, e.Source, unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	top := &part{fd: fd}
	s.parts, s.public = []*part{top}, e.Public
	// A single file's origin matters only if it may lie in a layer.
	if err := top.inspect(); err != nil || top.kind != unix.S_IFDIR && (!e.NoSetuid || e.ReadOnly) {
		return err
	}
	source, err := os.Readlink("/proc/thread-self/fd/" + strconv.Itoa(fd))
	if err != nil {
		return err
	}
	if s.table, err = os.Open("/proc/thread-self/mountinfo"); err != nil {
		return err
	}
	mounts, err := mountinfo.GetMountsFromReader(s.table, nil)
	if err != nil {
		return fmt.Errorf("read the host's mounts: %w", err)
	}
	if e.Recursive {
		err = s.descend(pointsBelow(source, mounts))
	}
	for _, p := range s.parts {
		if i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool { return uint64(m.ID) == p.mount }); i >= 0 {
			p.origin, p.upper = mountpoint.Locate(mounts[i], filepath.Join(source, p.path)), upperDirOf(mounts[i])
		}
	}
	return err
}

// pointsBelow returns the mount points below a directory, relative to it and sorted.
func pointsBelow(dir string, mounts []*mountinfo.Info) (paths []string) {
	for _, m := range mounts {
		if path, ok := strings.CutPrefix(m.Mountpoint, strings.TrimSuffix(dir, "/")+"/"); ok && path != "" {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

func (s *survey) descend(paths []string) error {
	for _, path := range paths {
		parent := s.parts[0]
		for _, p := range s.parts[1:] {
			if strings.HasPrefix(path, p.path+"/") {
				parent = p
			}
		}
		if parent.reason != nil {
			continue
		}
		p := probeInTime(s.parts[0].fd, path)
		if errors.Is(p.reason, errNoMount) {
			continue
		}
		if s.public && p.reason == nil && !isReachable(s.parts[0].fd, path, p.fd) {
			closeAll(p.fd)
			p.fd, p.reason = -1, errPrivate
		}
		parent.covers = append(parent.covers, strings.TrimPrefix(path[len(parent.path):], "/"))
		if s.parts = append(s.parts, p); len(s.parts) > passthrough.MaxExports {
			return passthrough.ErrTooManyExports
		}
	}
	return nil
}

var errPrivate = errors.New("not every user may read it")

// isReachable reports whether others may go from top to the mount at path, and read that.
func isReachable(top int, path string, mount int) bool {
	shows := func(dir int, name string) bool {
		var st unix.Statx_t
		return unix.Statx(dir, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, unix.STATX_MODE, &st) == nil && passthrough.IsPublic(st.Mode)
	}
	for path != "." {
		if path = filepath.Dir(path); !shows(top, path) {
			return false
		}
	}
	return shows(mount, "")
}

// errNoMount is for a mount that another one hides, or that has gone since.
var errNoMount = errors.New("nothing is mounted there")

// probeInTime gives up on a mount that hangs, which must not keep a container
// from starting that may never look at it.
func probeInTime(top int, path string) *part {
	top, err := unix.FcntlInt(uintptr(top), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return &part{path: path, fd: -1, reason: err}
	}
	result := make(chan *part, 1)
	go func() {
		defer closeAll(top)
		p := &part{path: path}
		if p.reason = p.probe(top); p.reason != nil {
			closeAll(p.fd)
			p.fd = -1
		}
		result <- p
	}()
	select {
	case p := <-result:
		return p
	case <-time.After(probePatience):
		go func() { closeAll((<-result).fd) }()
		return &part{path: path, fd: -1, reason: errors.New("it does not answer")}
	}
}

func (p *part) probe(top int) (err error) {
	p.fd, err = openBeneath(top, p.path)
	if slices.Contains([]error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP}, err) {
		return errNoMount
	}
	var st unix.Statx_t
	if err == nil {
		err = unix.Statx(p.fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &st)
	}
	switch {
	case err != nil:
		return err
	case st.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0:
		return errNoMount
	case !utf8.ValidString(p.path):
		return errors.New("its path is not UTF-8")
	}
	return p.inspect()
}

// inspect is the check that every mount gets, wherever in the tree it is.
func (p *part) inspect() error {
	var fs unix.Statfs_t
	if err := unix.Fstatfs(p.fd, &fs); err != nil {
		return err
	}
	if name, ok := kernelfs.Name(fs.Type); ok {
		return fmt.Errorf("the host's %s cannot be shared with a VM", name)
	}
	var st unix.Statx_t
	if err := unix.Statx(p.fd, "", unix.AT_EMPTY_PATH, unix.STATX_TYPE|unix.STATX_MNT_ID, &st); err != nil {
		return err
	}
	switch p.kind, p.flags, p.mount = st.Mode&unix.S_IFMT, fs.Flags, st.Mnt_id; p.kind {
	case unix.S_IFCHR, unix.S_IFBLK:
		return errors.New("a host device cannot be shared with a VM")
	case unix.S_IFLNK:
		return errors.New("it is a symbolic link")
	}
	return nil
}

// openBeneath returns -1 if it fails.
func openBeneath(dir int, path string) (int, error) {
	for {
		fd, err := unix.Openat2(dir, path, &unix.OpenHow{
			Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
		})
		if err != unix.EINTR {
			return fd, err
		}
	}
}

// closeAll passes over negative numbers.
func closeAll(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}
