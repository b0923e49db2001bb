package monitor

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestTheCreatorGetsTheRevisionAndCodes(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	monitor := os.NewFile(uintptr(pair[0]), "monitor")
	defer monitor.Close()
	link, err := helper.UnixConn(os.NewFile(uintptr(pair[1]), "creator"))
	check(t, err)
	process := Process{&helper.Process{Link: link}}
	defer process.Close()

	check(t, protocol.Write(monitor, result{Revision: protocol.CurrentRevision}))
	if revision, err := process.AwaitGuest(); err != nil || revision != protocol.CurrentRevision {
		t.Errorf("got %v, %v", revision, err)
	}
	for _, cause := range []error{unix.ENOSPC, protocol.ErrNoBoot, protocol.ErrVersion} {
		sent := fmt.Errorf("set up: %w", cause)
		check(t, protocol.Write(monitor, resultOf(sent)))
		if _, err := process.AwaitGuest(); !errors.Is(err, cause) || err.Error() != sent.Error() {
			t.Errorf("sent %v, and got %#v", sent, err)
		}
	}
}

func TestStartReadsAReleasedMonitor(t *testing.T) {
	for want, answer := range map[string]map[string]string{"<nil>": {}, "no tap": {"error": "no tap"}} {
		var wire bytes.Buffer
		check(t, protocol.Write(&wire, answer))
		conn := struct {
			io.Reader
			io.Writer
		}{&wire, io.Discard}
		if err := Start(conn, network.JoinOptions{}); fmt.Sprint(err) != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
