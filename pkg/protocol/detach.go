package protocol

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// No stream survives a snapshot. So a guest that is to be saved is detached from
// its host, and waits for a new session as one that has just booted does. The
// host that comes is the same one, or that of a clone. It says [Hello], opens
// the stand-in's streams, and calls [Attach].
const (
	// Detach freezes the sandbox's only container, and ends the file stream. After
	// an answer with no error, the host must [HangUp]. The answer is the usage so far.
	Detach Method[Empty, Exit] = "Detach"
	// Attach returns when the guest has caught up with the host's files.
	Attach Method[AttachRequest, Empty] = "Attach"
)

// AttachRequest is empty for the host that detached the guest, whose container
// then goes on as it was.
type AttachRequest struct {
	Clone *Clone `json:"clone,omitempty"`
}

// Clone makes a new container of the saved one. It waits for [Start].
type Clone struct {
	Container ContainerID `json:"container"`
	// Hostname and Resources replace the saved ones, if they are set.
	Hostname  string                `json:"hostname,omitempty"`
	Resources *specs.LinuxResources `json:"resources,omitempty"`
}

// Lend returns the port for a session, whose end leaves it open, and between two
// frames. A serial port has to serve the next session too.
func Lend(port *os.File) io.ReadWriteCloser { return lent{port} }

type lent struct{ *os.File }

func (l lent) Close() error { return l.SetReadDeadline(time.Now()) }

// hangUp is as long as the header of a frame, and is none.
const hangUp = "csbx: hangup"

// HangUp ends the guest's session on a port, once the host has closed its own.
// When it returns, nothing is on its way in either direction.
func HangUp(port *os.File, deadline time.Time) error {
	if err := port.SetDeadline(deadline); err != nil {
		return err
	}
	if _, err := port.WriteString(hangUp); err != nil {
		return err
	}
	in := bufio.NewReader(port)
	for last := make([]byte, len(ReadyLine)); !bytes.Equal(last, []byte(ReadyLine)); {
		next, err := in.ReadByte()
		if err != nil {
			return err
		}
		last[copy(last, last[1:])] = next
	}
	return port.SetDeadline(time.Time{})
}

// ConfirmHangUp is the last that a guest writes before the next session.
func ConfirmHangUp(port io.Writer) error {
	_, err := io.WriteString(port, ReadyLine)
	return err
}
