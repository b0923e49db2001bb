package shim

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/pkg/stdio"
	"golang.org/x/sys/unix"
)

func TestACheckpointEndsAContainerOnlyIfItsOutputIsRead(t *testing.T) {
	for name, c := range map[string]struct {
		client   string
		patience time.Duration
		refused  bool
		unread   int
	}{
		"a slow client":    {client: "while head -c 8192 >/dev/null; do sleep 0.05; done", patience: time.Minute},
		"a stalled client": {client: "exec sleep 600", patience: 100 * time.Millisecond, refused: true, unread: 64 << 10},
		"no client":        {patience: time.Minute, unread: 64 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "stdout")
			makeErr := unix.Mkfifo(path, 0o600)
			fifo, openErr := os.OpenFile(path, os.O_RDWR, 0)
			_, writeErr := fifo.Write(make([]byte, 64<<10))
			check(t, errors.Join(makeErr, openErr, writeErr))
			defer fifo.Close()
			if c.client != "" {
				client := exec.Command("sh", "-c", c.client)
				reader, openErr := os.Open(path)
				client.Stdin = reader
				check(t, errors.Join(openErr, client.Start(), reader.Close()))
				defer func() { _, _ = client.Process.Kill(), client.Wait() }()
			}
			saved := false
			err := withOutputRead(t.Context(), stdio.Stdio{Stdout: path}, c.patience, func() error { saved = true; return nil })
			if refused := err != nil && strings.Contains(err.Error(), "is not saved"); refused != c.refused || saved == c.refused || saved && err != nil {
				t.Errorf("saved is %v, with %v", saved, err)
			}
			if unread := levelOf(fifo).unread; unread != c.unread {
				t.Errorf("%d bytes are unread, want %d", unread, c.unread)
			}
		})
	}
}
