package helper

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// Subcommands send both kinds of message to the helpers of earlier releases, so neither may change.

// maxDescriptors is the most that one message can bring.
const maxDescriptors = 8

// Send writes a length and JSON, with any descriptors.
func Send[Message any](conn *net.UnixConn, message Message, fds ...int) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return write(conn, append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...), fds)
}

// Receive reads a message of [Send] that has at most limit bytes, and nothing after it.
func Receive[Message any](conn *net.UnixConn, limit uint32) (message Message, fds []int, err error) {
	var header [4]byte
	fds, err = read(conn, header[:])
	size := binary.LittleEndian.Uint32(header[:])
	if err == nil && size > limit {
		err = fmt.Errorf("a message has %d bytes, and the limit is %d", size, limit)
	}
	if err == nil {
		body := make([]byte, size)
		if _, err = io.ReadFull(conn, body); err == nil {
			err = json.Unmarshal(body, &message)
		}
	}
	if err != nil {
		for _, fd := range fds {
			unix.Close(fd)
		}
		return message, nil, err
	}
	return message, fds, nil
}

// SendFiles writes one byte, with the files.
func SendFiles(conn *net.UnixConn, files ...*os.File) error {
	return withDescriptors(files, nil, func(fds []int) error { return write(conn, []byte{0}, fds) })
}

// ReceiveFiles reads a message of [SendFiles].
func ReceiveFiles(conn *net.UnixConn) (files []*os.File, err error) {
	fds, err := read(conn, make([]byte, 1))
	for _, fd := range fds {
		files = append(files, os.NewFile(uintptr(fd), "received"))
	}
	return files, err
}

// UnixConn takes over the file of a Unix socket.
func UnixConn(file *os.File) (*net.UnixConn, error) {
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	socket, ok := conn.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(fmt.Errorf("%s is not a Unix socket", file.Name()), conn.Close())
	}
	return socket, nil
}

// Listeners takes over the helper's files in the role [Listener].
func (s *Self) Listeners() (listeners []net.Listener, err error) {
	for _, file := range s.Files[Listener] {
		listener, err := net.FileListener(file)
		if err := errors.Join(err, file.Close()); err != nil {
			return nil, fmt.Errorf("take over a listening socket: %w", err)
		}
		listeners = append(listeners, listener)
	}
	return listeners, nil
}

// withDescriptors calls use with those of the files after fds. [os.File.Fd] would put a
// file in blocking mode, for all who share it.
func withDescriptors(files []*os.File, fds []int, use func([]int) error) (err error) {
	if len(files) == 0 {
		return use(fds)
	}
	raw, err := files[0].SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = withDescriptors(files[1:], append(fds, int(fd)), use) })
	return errors.Join(controlErr, err)
}

func write(conn *net.UnixConn, data []byte, fds []int) (err error) {
	sent := 0
	if len(fds) > 0 {
		sent, _, err = conn.WriteMsgUnix(data, unix.UnixRights(fds...), nil)
	}
	if err == nil && sent < len(data) {
		_, err = conn.Write(data[sent:])
	}
	return err
}

// read fills data. The descriptors are close-on-exec, and the caller's even with an error.
func read(conn *net.UnixConn, data []byte) (fds []int, err error) {
	control := make([]byte, unix.CmsgSpace(4*maxDescriptors))
	n, size, _, _, err := conn.ReadMsgUnix(data, control)
	if err != nil {
		return nil, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0]) // Any other kind brings none.
	}
	_, err = io.ReadFull(conn, data[n:])
	return fds, err
}
