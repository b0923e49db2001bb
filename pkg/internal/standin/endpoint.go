package standin

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// terminalMajor is the major number of the devices in /dev/pts.
const terminalMajor = 136

// endpoint is one file of stdio. A checkpoint must know exactly which bytes have
// passed it, which a call that waits in the kernel would hide. So a monitor waits
// for its files between calls.
type endpoint struct {
	file *os.File
	// polled says that the file may be in blocking mode, and is waited for with poll.
	polled, socket bool

	// turn is taken for each call, and for as long as a checkpoint holds stdio. It
	// guards the fields below.
	turn chan struct{}
	// held is the last input that was read, or the output from a checkpoint that
	// is still to be written.
	held []byte
	// taken counts all input, up to the end of held.
	taken int64
}

// plainEndpoint is for a stand-in that cannot be saved. Its calls may wait.
func plainEndpoint(file *os.File) *endpoint {
	return &endpoint{file: file, turn: make(chan struct{}, 1)}
}

// newEndpoint takes over a descriptor. Its mode belongs to the caller too, and
// must stay, so a pipe or a terminal is opened anew.
func newEndpoint(fd int, name string) *endpoint {
	var stat unix.Stat_t
	mode, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	err = cmp.Or(err, unix.Fstat(fd, &stat))
	kind, reopened := stat.Mode&unix.S_IFMT, false
	if err == nil && (kind == unix.S_IFIFO || kind == unix.S_IFCHR && unix.Major(stat.Rdev) == terminalMajor) {
		own, err := unix.Open(fmt.Sprint("/proc/self/fd/", fd), mode&unix.O_ACCMODE|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
		if reopened = err == nil; reopened {
			unix.Close(fd)
			fd = own
		}
	}
	e := plainEndpoint(os.NewFile(uintptr(fd), name))
	e.polled, e.socket = !reopened, kind == unix.S_IFSOCK
	return e
}

// read returns the next input, and keeps it as held.
func (e *endpoint) read(buffer []byte) ([]byte, error) {
	var n int
	err := e.call("read", syscall.RawConn.Read, unix.POLLIN, func(fd int) (err error) {
		if e.socket {
			n, _, err = unix.Recvfrom(fd, buffer, unix.MSG_DONTWAIT)
		} else {
			n, err = unix.Read(fd, buffer)
		}
		n = max(n, 0)
		e.held, e.taken = buffer[:n], e.taken+int64(n)
		return err
	})
	if n == 0 {
		return nil, cmp.Or(err, io.EOF)
	}
	return buffer[:n], nil
}

// write writes all of data, and tells passed of each part in the turn that wrote
// it. What is left after a failure has passed too, since nobody will get it.
func (e *endpoint) write(data []byte, passed func(n int)) (err error) {
	for len(data) > 0 && err == nil {
		err = e.call("write", syscall.RawConn.Write, unix.POLLOUT, func(fd int) (err error) {
			var n int
			if e.socket {
				n, err = unix.SendmsgN(fd, data, nil, nil, unix.MSG_DONTWAIT)
			} else {
				n, err = unix.Write(fd, data)
			}
			if err == nil {
				data = data[n:]
				passed(n)
			}
			return err
		})
	}
	if err != nil {
		e.turn <- struct{}{}
		passed(len(data))
		<-e.turn
	}
	return err
}

// call makes one system call in its turn, once the file is ready for it.
func (e *endpoint) call(name string, use func(syscall.RawConn, func(uintptr) bool) error, event int16, do func(fd int) error) error {
	raw, err := e.file.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := use(raw, func(fd uintptr) (done bool) {
		for {
			if e.polled {
				// Any other failure shows in the call.
				if _, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: event}}, -1); errors.Is(err, unix.EINTR) {
					continue
				}
			}
			e.turn <- struct{}{}
			err = do(int(fd))
			<-e.turn
			if early := errors.Is(err, unix.EAGAIN); !errors.Is(err, unix.EINTR) && (!early || !e.polled) {
				return !early
			}
		}
	})
	if err = cmp.Or(waitErr, err); err != nil {
		return &os.PathError{Op: name, Path: e.file.Name(), Err: err}
	}
	return nil
}
