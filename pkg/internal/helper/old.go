package helper

import (
	"os"

	"golang.org/x/sys/unix"
)

// Prepare is going away. The caller starts the command, and closes its extra file.
func (p Program[Config]) Prepare(keepNetwork bool) (process *Process, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	process = &Process{Cmd: p.policy.command(Options{}, os.NewFile(uintptr(pair[1]), "link"))}
	if keepNetwork {
		process.Cmd.SysProcAttr.Cloneflags &^= network
	}
	process.Link, err = UnixConn(os.NewFile(uintptr(pair[0]), "link"))
	return process, err
}
