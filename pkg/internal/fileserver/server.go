// Package fileserver runs the confined process that shares host files with one
// sandbox, and talks to it. docs/file-sharing.md describes the whole.
package fileserver

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/internal/thread"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// The descriptors that Main inherits.
const (
	controlFD = 3 + iota
	parentFD
)

const userVariable = "CSBX_SANDBOX_USER"

// notePrefix starts a line of the server's output that is meant for the log.
const notePrefix = "note: "

// maxLastWords bounds what is kept of the server's output.
const maxLastWords = 2048

// Server is a file server process, as its parent sees it.
type Server struct {
	// link carries the streams. The server exits when it closes.
	link *os.File
	pid  int
	wait func() error
}

// Start runs argv, which must call Main, in namespaces of its own. control is a
// listening Unix stream socket for Clients, and stays the caller's to close.
// user is a uid of the sandbox's own, for the limits of inotify.
// Start does not wait for the server to confine itself.
func Start(argv []string, control *os.File, user int) (*Server, error) {
	s, err := start(argv, control, user)
	if err != nil {
		return nil, fmt.Errorf("start the file server: %w", err)
	}
	return s, nil
}

func start(argv []string, control *os.File, user int) (*Server, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	link, theirs := os.NewFile(uintptr(pair[0]), "file server"), os.NewFile(uintptr(pair[1]), "parent")
	defer theirs.Close()

	// Stdio is the link too, so the server holds not even the host's /dev/null.
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = theirs, theirs, theirs
	cmd.ExtraFiles = []*os.File{control, theirs}
	cmd.Env = []string{
		userVariable + "=" + strconv.Itoa(user),
		"GOMAXPROCS=2", "GOGC=50", "MALLOC_ARENA_MAX=1",
		"GODEBUG=containermaxprocs=0", // or Go keeps the host's cgroup files open
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Setsid:     true,
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
	}
	err = thread.Dispose(func() error {
		return steps.InOrder(steps.To("bound its capabilities", narrowBound), steps.To("run it", cmd.Start))
	})
	if err != nil {
		_ = link.Close()
		return nil, err
	}
	return &Server{link: link, pid: cmd.Process.Pid, wait: sync.OnceValue(func() error {
		words := readOutput(link)
		if err := cmd.Wait(); err != nil {
			return fmt.Errorf("the file server died (%w): %q", err, words)
		}
		return nil
	})}, nil
}

// readOutput logs the server's notes until it ends, and returns the rest that it wrote.
func readOutput(output io.Reader) (lastWords string) {
	notes := 0
	for lines := bufio.NewScanner(output); lines.Scan(); {
		if note, ok := strings.CutPrefix(lines.Text(), notePrefix); !ok {
			lastWords += lines.Text() + "\n"
			lastWords = lastWords[:min(len(lastWords), maxLastWords)]
		} else if notes++; notes <= passthrough.MaxNotes {
			logrus.Warn(note)
		}
	}
	_, _ = io.Copy(io.Discard, output)
	return strings.TrimSpace(lastWords)
}

// Attach hands the server the guest's stream, or the next one of a guest that has
// detached. The caller closes its own copy.
func (s *Server) Attach(stream *os.File) error {
	raw, err := stream.SyscallConn()
	if err == nil {
		var sendErr error
		err = raw.Control(func(fd uintptr) {
			// Room for whole replies lets the server read on while the VMM copies.
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, fileshare.MaxPayload)
			sendErr = unix.Sendmsg(int(s.link.Fd()), []byte{0}, unix.UnixRights(int(fd)), nil, unix.MSG_NOSIGNAL)
		})
		err = errors.Join(err, sendErr)
	}
	if err != nil {
		return fmt.Errorf("attach the file server to the guest: %w", err)
	}
	return nil
}

// Wait logs the server's notes until it has exited. It returns nil if that was because
// the guest closed the stream, and otherwise an error with the server's last words.
func (s *Server) Wait() error { return s.wait() }
