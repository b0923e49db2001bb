package launcher

import (
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// CheckCommand returns the error that libcontainer would give for a command
// that is missing or cannot be run, had it seen the command instead of the
// launcher. Engines read those words to choose between 126 and 127.
//
// initPID is the container's first process, created or running. p may be
// wrapped or not. In doubt the result is nil, and the launcher has the last word.
func CheckCommand(initPID int, p *specs.Process) error {
	args := p.Args
	if len(args) > 0 && (args[0] == Init || args[0] == Exec || args[0] == unconfined) {
		args = args[1:]
	}
	if len(args) == 0 {
		return errors.New("args must not be empty")
	}
	root, err := unix.Open(fmt.Sprintf("/proc/%d/root", initPID), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(root)
	if err := lookPath(root, args[0], p); err != nil {
		return &exec.Error{Name: args[0], Err: err}
	}
	return nil
}

func lookPath(root int, command string, p *specs.Process) error {
	if strings.Contains(command, "/") {
		return executable(root, p.Cwd, command)
	}
	for _, variable := range slices.Backward(p.Env) {
		if dirs, ok := strings.CutPrefix(variable, "PATH="); ok {
			for dir := range strings.SplitSeq(dirs, ":") {
				if executable(root, p.Cwd, path.Join(dir, command)) == nil {
					return nil
				}
			}
			break
		}
	}
	return exec.ErrNotFound
}

func executable(root int, cwd, name string) error {
	full := name
	if !path.IsAbs(name) {
		full = cwd + "/" + name
	}
	fd, err := unix.Openat2(root, full, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if err != nil {
		// /proc/self means nothing from outside the container.
		if (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)) && !strings.HasPrefix(full, "/proc/") {
			return &fs.PathError{Op: "stat", Path: name, Err: err}
		}
		return nil
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	switch err := unix.Fstat(fd, &stat); {
	case err != nil:
	case stat.Mode&unix.S_IFMT == unix.S_IFDIR:
		// Engines know only the second half.
		return fmt.Errorf("%w: %w", unix.EISDIR, fs.ErrPermission)
	case stat.Mode&0o111 == 0:
		return fs.ErrPermission
	}
	return nil
}
