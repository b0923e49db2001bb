package shim

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/pkg/process"
	"github.com/containerd/containerd/pkg/stdio"
	"golang.org/x/sys/unix"
)

// A binary-v2:// logger differs from a binary:// one only in that it must write a
// byte once it is ready, so that one that crashes is noticed. The 1.7 line runs
// only the older kind, and keeps that byte to itself. So it is given the shim as
// the logger, which swaps that pipe for one of its own, and becomes the real one.

const (
	strictScheme = "binary-v2"
	// loggerFlag is followed by the logger's URI, whose fragment is the shim's pipe.
	loggerFlag = "-logger"
	// readyFD is where a logger says that it is ready.
	readyFD = 5
)

// readiness is the pipe on which a logger reports. It is nil for other kinds of output.
type readiness struct {
	logger string
	pipe   *os.File
}

// wrapLogger returns the streams to hand to containerd's process package.
func wrapLogger(streams stdio.Stdio) (stdio.Stdio, *readiness, error) {
	if !strings.HasPrefix(streams.Stdout, strictScheme+":") {
		return streams, nil, nil
	}
	uri, err := url.Parse(streams.Stdout)
	if err != nil {
		return streams, nil, err
	}
	if _, err := exec.LookPath(uri.Path); err != nil {
		return streams, nil, fmt.Errorf("start the logger: %w", err)
	}
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return streams, nil, os.NewSyscallError("pipe2", err)
	}
	// The logger opens a write end of its own, which must be the only one.
	_ = unix.Close(ends[1])
	uri.Fragment = strconv.Itoa(ends[0])
	streams.Stdout = "binary:///proc/self/exe?" + url.Values{loggerFlag: {uri.String()}}.Encode()
	streams.Stderr = streams.Stdout
	return streams, &readiness{uri.Path, os.NewFile(uintptr(ends[0]), "readiness")}, nil
}

// becomeLogger returns only if it fails.
func becomeLogger(argument string) error {
	uri, err := url.Parse(argument)
	if err != nil {
		return err
	}
	pipe, err := unix.Open(fmt.Sprintf("/proc/%d/fd/%s", os.Getppid(), uri.Fragment), unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	if err := unix.Dup2(pipe, readyFD); err != nil {
		return err
	}
	logger := process.NewBinaryCmd(uri, "", "")
	return unix.Exec(logger.Path, logger.Args, os.Environ())
}

// await follows the call that has started the logger.
func (r *readiness) await(ctx context.Context) error {
	if r == nil {
		return nil
	}
	defer context.AfterFunc(ctx, func() { _ = r.pipe.SetReadDeadline(time.Now()) })()
	if n, _ := r.pipe.Read(make([]byte, 1)); n == 0 {
		return errors.Join(fmt.Errorf("the logging binary %s did not call ready; it may have crashed", r.logger), ctx.Err())
	}
	return nil
}

func (r *readiness) close() {
	if r != nil {
		r.pipe.Close()
	}
}
