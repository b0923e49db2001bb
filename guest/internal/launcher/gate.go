package launcher

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// The launcher finds a gate, and with no profile itself, in these descriptors.
const (
	gateFD       = 3
	unconfinedFD = 4
	// unconfined is its name in a container that has no /.csbx. It only passes the gate.
	unconfined = "/proc/self/fd/4"
)

// Gate holds a launcher that has done all but start its program. Only then is the
// process put in its run, which so pays for nothing of libcontainer's or the launcher's.
type Gate struct {
	conn *net.UnixConn
	// files are the launcher's.
	files []*os.File
}

// NewGate returns one for a process that [Wrap] has put behind the launcher.
func NewGate() (*Gate, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("make the run's gate: %w", err)
	}
	near, far := os.NewFile(uintptr(fds[0]), "gate"), os.NewFile(uintptr(fds[1]), "gate")
	defer near.Close()
	var conn net.Conn
	if err = unix.SetsockoptInt(fds[0], unix.SOL_SOCKET, unix.SO_PASSCRED, 1); err == nil {
		conn, err = net.FileConn(near)
	}
	if err != nil {
		far.Close()
		return nil, fmt.Errorf("make the run's gate: %w", err)
	}
	unixConn, _ := conn.(*net.UnixConn) // The socket is of that family.
	return &Gate{conn: unixConn, files: []*os.File{far}}, nil
}

// NewUnconfinedGate puts a process of a container with no profile behind the launcher at
// program, and returns its gate. The container needs /proc.
func NewUnconfinedGate(program string, p *specs.Process) (*Gate, error) {
	own, err := copyOf(program)
	if err != nil {
		return nil, fmt.Errorf("copy the launcher: %w", err)
	}
	g, err := NewGate()
	if err != nil {
		own.Close()
		return nil, err
	}
	g.files, p.Args = append(g.files, own), append([]string{unconfined}, p.Args...)
	return g, nil
}

// copyOf keeps a container's root from writing to the launcher of others through /proc.
func copyOf(program string) (*os.File, error) {
	content, err := os.ReadFile(program)
	if err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate("launcher", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "launcher")
	if _, err := file.Write(content); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Files returns the launcher's descriptors, from 3 on. A nil gate has none.
func (g *Gate) Files() []*os.File {
	if g == nil {
		return nil
	}
	return g.files
}

// Await returns the process that has come to the gate, which may be a child of the one
// that was started. It fails once the gate is closed.
func (g *Gate) Await() (pid int, err error) {
	_, sender, err := Receive(g.conn)
	if err != nil {
		return 0, err
	}
	return int(sender.Pid), nil
}

// Open lets that process start its program.
func (g *Gate) Open() { _, _ = g.conn.Write([]byte{0}) } // It may have been killed.

// Close makes a process that has not been let through exit. It does nothing to nil.
func (g *Gate) Close() {
	if g == nil {
		return
	}
	g.conn.Close()
	for _, file := range g.files {
		file.Close()
	}
}

// Receive returns a launcher's next message, and who the kernel says has sent it.
func Receive(conn *net.UnixConn) ([]byte, *unix.Ucred, error) {
	// With no room for them, descriptors that are sent along are dropped.
	data, extra := make([]byte, MaxRequest), make([]byte, unix.CmsgSpace(unix.SizeofUcred))
	size, extraSize, _, _, err := conn.ReadMsgUnix(data, extra)
	if err != nil {
		return nil, nil, err
	}
	messages, err := unix.ParseSocketControlMessage(extra[:extraSize])
	if err != nil || len(messages) != 1 {
		return nil, nil, errors.New("the request has no sender")
	}
	sender, err := unix.ParseUnixCredentials(&messages[0])
	return data[:size], sender, err
}
