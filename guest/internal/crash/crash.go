// Package crash takes the cores of a guest's processes, and says what went
// wrong in each.
//
// The kernel holds a process while its core's pipe is open. In that time the
// agent reads the core's first notes, copies the stack and opens the mapped
// files. It then lets the process end, so that the rest is not on its clock, and
// leaves all that the workload wrote to a helper with no privilege.
package crash

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"sync"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// maxDumps bounds the processes that dump at once, each of which costs a helper
// outside its container's limits. The kernel ends further ones with no core.
const maxDumps = 32

// Dump is a process that is dumping core.
type Dump struct {
	PID int
	// Signal is the one that it dies of.
	Signal unix.Signal

	thread int
	// limit is its RLIMIT_CORE.
	limit uint64
	core  io.ReadCloser
	// head is what has been read of the core.
	head bytes.Buffer
}

// Listen calls handle for each dump, on a goroutine of its own. There are none
// before [Enable].
func Listen(handle func(*Dump)) error {
	socket, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: unwind.Socket})
	if err != nil {
		return err
	}
	go func() {
		for {
			dump, err := receive(socket)
			if err != nil {
				logrus.WithError(err).Warn("a crash goes unreported")
				continue
			}
			go handle(dump)
		}
	}()
	return os.Chmod(unwind.Socket, 0o600)
}

// Enable sends the cores of the whole guest to [Listen].
var Enable = sync.OnceValue(func() error {
	return errors.Join(
		// With no limit, the kernel would not wait for the pipe to close.
		os.WriteFile("/proc/sys/kernel/core_pipe_limit", []byte(strconv.Itoa(maxDumps)), 0),
		os.WriteFile("/proc/sys/kernel/core_pattern", []byte("|"+unwind.Program+" "+unwind.HandOver+" %P %I %s %c"), 0),
	)
})

func receive(socket *net.UnixConn) (*Dump, error) {
	message, control := make([]byte, 128), make([]byte, unix.CmsgSpace(4))
	n, controlSize, _, _, err := socket.ReadMsgUnix(message, control)
	if err != nil {
		return nil, err
	}
	parts, err := unix.ParseSocketControlMessage(control[:controlSize])
	if err != nil || len(parts) != 1 {
		return nil, errors.New("its core did not arrive")
	}
	fds, err := unix.ParseUnixRights(&parts[0])
	if err != nil {
		return nil, err
	}
	d := &Dump{core: os.NewFile(uintptr(fds[0]), "core")}
	if _, err := fmt.Sscan(string(message[:n]), &d.PID, &d.thread, &d.Signal, &d.limit); err != nil {
		return nil, errors.Join(err, d.core.Close())
	}
	return d, nil
}

// IsCrash tells a program's own failure from a limit, a denied call and SIGQUIT.
func (d *Dump) IsCrash() bool {
	switch d.Signal {
	case unix.SIGSEGV, unix.SIGBUS, unix.SIGFPE, unix.SIGILL, unix.SIGABRT, unix.SIGTRAP:
		return true
	}
	return false
}

// file is a file of the thread in /proc. The process's first may have ended.
func (d *Dump) file(name string) string { return fmt.Sprintf("/proc/%d/%s", d.thread, name) }
