package proxy

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"

	"github.com/csbx/csbx/pkg/internal/egress"
)

// From RFC 8446.
const (
	recordCipherChange = 20
	recordAlert        = 21
	recordHandshake    = 22
	recordData         = 23
	recordHeaderSize   = 5

	messageServerHello = 2
	messageHeaderSize  = 4
)

// accessDenied is that fatal alert, in its record.
var accessDenied = []byte{recordAlert, 3, 3, 0, 2, 2, 49}

// serveTLS sends the server nothing but checked ClientHellos until it has settled on one.
func (c *connection) serveTLS() error {
	if err := c.passClientHello(); errors.Is(err, errDenied) || errors.Is(err, errNameless) {
		_, err = c.guest.Write(accessDenied)
		return err
	} else if err != nil {
		return err
	}
	c.expect(c.peer)
	c.delivered.Store(true) // A client waits for the answer to its ClientHello.
	retry, err := readServerHello(c.fromPeer, c.guest)
	c.delivered.Store(false)
	return c.relay(func() {
		if err == nil && retry {
			// Not every server insists that the second ClientHello has the first one's name.
			c.expect(c.guest)
			if err = passOtherRecords(c.fromGuest, c.peer); err == nil {
				err = c.passClientHello()
			}
		}
		if err == nil {
			c.passTheRest()
		}
	})
}

func (c *connection) passClientHello() error {
	name, size, err := peekClientHello(c.fromGuest)
	if err := c.admit(name, err); err != nil {
		return err
	}
	_, err = io.CopyN(c.peer, c.fromGuest, int64(size))
	return err
}

// peekClientHello returns the server name of the ClientHello that r begins with, and
// the size of its records, which hold nothing else.
func peekClientHello(r *bufio.Reader) (name egress.Name, size int, err error) {
	records, message, more, err := peekHandshake(r)
	if err != nil {
		return "", 0, err
	}
	var stated string
	config := &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		stated = hello.ServerName
		return nil, errDenied // This ends the handshake before any key is made.
	}}
	if len(message) > 0 && !more {
		_ = tls.Server(replay{from: bytes.NewReader(records)}, config).Handshake()
	}
	name, err = parseHost(stated)
	return name, len(records), err
}

// readServerHello passes on what precedes a ServerHello, and tells whether that
// asks for another ClientHello.
func readServerHello(r *bufio.Reader, client io.Writer) (retry bool, err error) {
	if err := passOtherRecords(r, client); err != nil {
		return false, err
	}
	_, message, _, err := peekHandshake(r)
	if err != nil {
		return false, err
	}
	const randomAt = messageHeaderSize + 2
	if message[0] != messageServerHello || len(message) < randomAt {
		return false, errors.New("the server sent no ServerHello")
	}
	retryRandom := sha256.Sum256([]byte("HelloRetryRequest"))
	return bytes.HasPrefix(message[randomAt:], retryRandom[:]), nil
}

// peekHandshake returns the records that hold r's first handshake message, the
// message, and whether the last of them goes on beyond it.
func peekHandshake(r *bufio.Reader) (records, message []byte, more bool, err error) {
	for {
		start := len(records) + recordHeaderSize
		if records, err = peek(r, start); err != nil {
			return nil, nil, false, err
		}
		header := records[start-recordHeaderSize:]
		if header[0] != recordHandshake || header[1] != 3 || payloadSize(header) == 0 {
			return nil, nil, false, errNameless
		}
		if records, err = peek(r, start+payloadSize(header)); err != nil {
			return nil, nil, false, err
		}
		if message = append(message, records[start:]...); len(message) >= messageHeaderSize {
			if size := messageHeaderSize + int(binary.BigEndian.Uint32(message)&0xffffff); len(message) >= size {
				return records, message[:size], len(message) > size, nil
			}
		}
	}
}

// passOtherRecords copies records until the next is one of a handshake.
func passOtherRecords(r *bufio.Reader, w io.Writer) error {
	for {
		header, err := r.Peek(recordHeaderSize)
		if err != nil {
			return err
		}
		switch header[0] {
		case recordHandshake:
			return nil
		case recordCipherChange, recordAlert, recordData:
			if _, err := io.CopyN(w, r, int64(recordHeaderSize+payloadSize(header))); err != nil {
				return err
			}
		default:
			return errNameless
		}
	}
}

func payloadSize(header []byte) int { return int(binary.BigEndian.Uint16(header[3:])) }

// replay shows crypto/tls what was read, and drops its answer. A handshake
// uses no other method.
type replay struct {
	net.Conn
	from io.Reader
}

func (r replay) Read(buffer []byte) (int, error) { return r.from.Read(buffer) }

func (replay) Write(data []byte) (int, error) { return len(data), nil }
