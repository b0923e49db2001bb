package monitor

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestTheCreatorGetsTheRevisionAndCodes(t *testing.T) {
	reader, writer, err := os.Pipe()
	check(t, err)
	defer reader.Close()
	defer writer.Close()
	pending, inherited := &Pending{setUp: reader}, &inheritance{setUp: writer}

	guest := Guest{Revision: protocol.CurrentRevision}
	inherited.reportSetUp(guest, nil)
	if err := pending.AwaitGuest(); err != nil || pending.Guest != guest {
		t.Errorf("got %v, %v", pending.Guest, err)
	}
	for _, cause := range []error{unix.ENOSPC, protocol.ErrNoBoot, protocol.ErrVersion} {
		sent := fmt.Errorf("set up: %w", cause)
		inherited.reportSetUp(Guest{}, sent)
		if err := pending.AwaitGuest(); !errors.Is(err, cause) || err.Error() != sent.Error() {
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
