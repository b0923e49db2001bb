package shim

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/containerd/containerd/pkg/stdio"
	"golang.org/x/sys/unix"
)

const (
	// stallPatience is how long a client may leave a FIFO unread during a checkpoint.
	stallPatience = 20 * time.Second
	// refillTime is long enough for the shim to fill an empty FIFO, if it has more.
	refillTime = 500 * time.Millisecond
	// lookInterval is for FIFOs, which raise no event when they become empty.
	lookInterval = 20 * time.Millisecond
)

// withOutputRead runs save, which ends a container with a checkpoint. Output in the
// shim's pipes and FIFOs is in no checkpoint, and clients such as ctr stop reading at
// the exit. So save runs only if they are reading, and this returns when they are done.
func withOutputRead(ctx context.Context, streams stdio.Stdio, patience time.Duration, save func() error) error {
	var fifos []*os.File
	for _, path := range []string{streams.Stdout, streams.Stderr} {
		if info, err := os.Stat(path); err != nil || info.Mode().Type() != fs.ModeNamedPipe {
			continue // It is a file or a logger, which the shim writes to its end.
		}
		fifo, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer fifo.Close()
		fifos = append(fifos, fifo)
		if err := awaitReader(ctx, fifo, patience, false); err != nil {
			return fmt.Errorf("the container is not saved, because %w; read it, or leave the container running", err)
		}
	}
	if err := save(); err != nil {
		return err
	}
	for _, fifo := range fifos {
		if err := awaitReader(ctx, fifo, patience, true); err != nil {
			return fmt.Errorf("the container is saved and has ended, but %w, and the checkpoint lacks that part", err)
		}
	}
	return nil
}

// awaitReader returns when a FIFO's client has read some of it, or with toEnd all.
// One that has gone, as after `ctr run --detach`, is not waited for.
func awaitReader(ctx context.Context, fifo *os.File, patience time.Duration, toEnd bool) error {
	last, since := levelOf(fifo), time.Now()
	if last.unread > 0 && !isOpenElsewhere(fifo.Name()) {
		return nil
	}
	for {
		now := levelOf(fifo)
		moved := now.unread != last.unread || now.written != last.written
		if moved {
			last, since = now, time.Now()
		}
		switch {
		case !toEnd && (moved || now.unread == 0), now.unread == 0 && (now.ended || time.Since(since) >= refillTime):
			return nil
		case now.unread > 0 && time.Since(since) >= patience:
			return fmt.Errorf("its client has read none of its output for %v", patience)
		}
		select {
		case <-ctx.Done():
			return errors.Join(errors.New("its client has not read its output"), ctx.Err())
		case <-time.After(lookInterval):
		}
	}
}

// level is the state of a FIFO. One that is refilled at once differs only in written.
type level struct {
	unread  int
	written unix.Timespec
	ended   bool
}

func levelOf(fifo *os.File) (l level) {
	raw, _ := fifo.SyscallConn() // None of these fail on an open FIFO.
	_ = raw.Control(func(fd uintptr) {
		polled, stat := []unix.PollFd{{Fd: int32(fd)}}, unix.Stat_t{}
		_, _ = unix.Poll(polled, 0)
		_ = unix.Fstat(int(fd), &stat)
		l.unread, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ)
		l.written, l.ended = stat.Mtim, polled[0].Revents&unix.POLLHUP != 0
	})
	return l
}

// isOpenElsewhere tells whether another process has a file open. A FIFO cannot tell,
// since the shim is a reader too.
func isOpenElsewhere(path string) bool {
	path, _ = filepath.EvalSymlinks(path)
	links, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	own := "/proc/" + strconv.Itoa(os.Getpid()) + "/fd"
	return slices.ContainsFunc(links, func(link string) bool {
		target, err := os.Readlink(link)
		return err == nil && target == path && filepath.Dir(link) != own
	})
}
