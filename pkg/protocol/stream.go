package protocol

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/hashicorp/yamux"
)

// StreamKind says what a stream of the control session carries.
type StreamKind string

// The kinds of stream. The guest opens only [StreamDNS] and [StreamAttempts].
const (
	// StreamRPC carries one ttrpc call to the agent.
	StreamRPC StreamKind = "rpc"
	// StreamProcess carries a [Command] at a time to the guest and a [Notice]
	// at a time back. The process is killed when the stream ends.
	StreamProcess StreamKind = "process"
	// StreamStdin, StreamStdout and StreamStderr carry a process's bytes.
	StreamStdin  StreamKind = "stdin"
	StreamStdout StreamKind = "stdout"
	StreamStderr StreamKind = "stderr"
	// StreamDNS carries a [NameQuery] from the guest.
	StreamDNS StreamKind = "dns"
	// StreamAttempts carries an [Attempt] at a time from a guest whose network
	// is filtered.
	StreamAttempts StreamKind = "attempts"
	// StreamForward carries a connection to a port on the sandbox's localhost.
	StreamForward StreamKind = "forward"
)

// Header is the first message of every stream.
type Header struct {
	Kind    StreamKind `json:"kind"`
	Process ProcessID  `json:"process,omitempty"`
}

// MaxMessageSize bounds a message outside of RPC, in bytes.
const MaxMessageSize = 64 << 10

// Write sends one length-prefixed message in a single write.
func Write[Message any](w io.Writer, message Message) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(body) > MaxMessageSize {
		return errTooLarge(len(body))
	}
	_, err = w.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...))
	return err
}

// Read receives one message, and no byte beyond it.
func Read[Message any](r io.Reader) (Message, error) {
	var message Message
	var prefix [4]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return message, err
	}
	size := int(binary.BigEndian.Uint32(prefix[:]))
	if size > MaxMessageSize {
		return message, errTooLarge(size)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return message, fmt.Errorf("message cut short: %w", err)
	}
	err := unmarshal(body, &message)
	return message, err
}

// unmarshal keeps the sender's bytes, which a decoder may quote, out of its error.
func unmarshal[Message any](body []byte, message *Message) error {
	if err := json.Unmarshal(body, message); err != nil {
		return errors.New(Printable(err.Error(), maxErrorLength))
	}
	return nil
}

func errTooLarge(size int) error {
	return fmt.Errorf("message of %d bytes is over the limit of %d", size, MaxMessageSize)
}

// HostSession starts the host's end of the control session.
func HostSession(port io.ReadWriteCloser) (*yamux.Session, error) {
	return yamux.Client(&withoutPings{ReadWriteCloser: &wholeFrames{ReadWriteCloser: port}}, sessionConfig())
}

// GuestSession starts the guest's end of the control session.
func GuestSession(port io.ReadWriteCloser) (*yamux.Session, error) {
	return yamux.Server(&wholeFrames{ReadWriteCloser: port}, sessionConfig())
}

// MaxStreams bounds the streams of a session. It is above what [MaxProcesses]
// and the network use, and is met when a guest does not close its side of them.
const MaxStreams = 2048

// OpenStream opens a stream of the session and sends its header.
func OpenStream(session *yamux.Session, header Header) (net.Conn, error) {
	if session.NumStreams() >= MaxStreams {
		return nil, fmt.Errorf("the sandbox already has %d streams open", MaxStreams)
	}
	stream, err := session.Open()
	if err != nil {
		return nil, err
	}
	if err := Write(stream, header); err != nil {
		stream.Close()
		return nil, err
	}
	return stream, nil
}

func sessionConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	// Each waiting stream may buffer a window of 256 KiB.
	config.AcceptBacklog = 64
	// A starved or suspended host must not cost a sandbox its session, so
	// deadlines belong to the callers. An idle guest also stays asleep.
	config.EnableKeepAlive = false
	config.ConnectionWriteTimeout = 24 * time.Hour
	config.StreamOpenTimeout = 0
	// A stream that one side has closed may be read for as long as it takes.
	config.StreamCloseTimeout = 0
	config.LogOutput = io.Discard
	return config
}

// CloseWrite ends the sending half of a stream, or of a socket that leads to
// one, and leaves the other half open.
func CloseWrite(stream net.Conn) error {
	if socket, ok := stream.(interface{ CloseWrite() error }); ok {
		return socket.CloseWrite()
	}
	return stream.Close() // On a stream of the session, that is all that Close does.
}
