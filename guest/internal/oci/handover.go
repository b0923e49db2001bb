package oci

// libcontainer starts a first process by running this program, in which its
// nsexec makes the namespaces, forks, and names the child to the parent. For a
// container with a [standby], hand_over comes before nsexec. It sends all that
// the process was given to the standby, and exits. The standby answers the
// parent as nsexec would, and goes on into libcontainer's own init.

/*
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { HANDOVER_FD = 3, HANDED_FILES = 12, HANDED_VARIABLES = 16 };

extern char **environ;

__attribute__((constructor(101))) static void hand_over(void) {
	// Whatever else libcontainer puts at this number is a stream.
	int type;
	socklen_t size = sizeof type;
	if (!getenv("_LIBCONTAINER_INITPIPE") || getsockopt(HANDOVER_FD, SOL_SOCKET, SO_TYPE, &type, &size) || type != SOCK_SEQPACKET)
		return;

	struct iovec variables[HANDED_VARIABLES];
	int fds[HANDED_FILES], nvariables, nfds;
	for (nvariables = 0; environ[nvariables] && nvariables < HANDED_VARIABLES; nvariables++)
		variables[nvariables] = (struct iovec){environ[nvariables], strlen(environ[nvariables]) + 1};
	for (nfds = 0; fcntl(nfds, F_GETFD) >= 0 && nfds < HANDED_FILES; nfds++)
		fds[nfds] = nfds;
	if (environ[nvariables] || fcntl(nfds, F_GETFD) >= 0)
		_exit(1);

	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fds)];
	struct msghdr message = {
		.msg_iov = variables, .msg_iovlen = nvariables, .msg_control = control, .msg_controllen = CMSG_SPACE(nfds * sizeof *fds),
	};
	struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
	*rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(nfds * sizeof *fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(rights), fds, nfds * sizeof *fds);
	_exit(sendmsg(HANDOVER_FD, &message, MSG_NOSIGNAL) < 0);
}
*/
import "C"

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	standbyVariable = "_CSBX_STANDBY"
	handoverFD      = C.HANDOVER_FD
	handedFiles     = C.HANDED_FILES
	// initName is what nsexec calls the process until it runs its program.
	initName = "runc:[2:INIT]"
)

// standBy is the standby's life until libcontainer's init. It returns io.EOF if
// the agent has no use for it.
func standBy() error {
	message := make([]byte, 4096)
	size, err := unix.Read(handoverFD, message)
	if err != nil {
		return err
	}
	pid := string(message[:size])
	// This builds the codecs that decoding the container's config will need.
	_, codecErr := json.Marshal(configs.Config{})
	loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}
	if err := errors.Join(codecErr, netlink.LinkSetUp(loopback), os.WriteFile("/proc/self/comm", []byte(initName), 0)); err != nil {
		return err
	}
	if _, err := unix.Write(handoverFD, []byte{0}); err != nil {
		return err
	}
	if err := receiveHandover(message); err != nil {
		return err
	}
	// This holds for the main thread, which does all of init, and alone outlives it.
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	return answerAsNsexec(pid)
}

// receiveHandover takes on the other process's environment and descriptors.
func receiveHandover(message []byte) error {
	control := make([]byte, unix.CmsgSpace(4*handedFiles))
	size, controlSize, _, _, err := unix.Recvmsg(handoverFD, message, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("recvmsg", err)
	}
	rights, err := unix.ParseSocketControlMessage(control[:controlSize])
	if err != nil || len(rights) != 1 {
		return io.EOF
	}
	fds, err := unix.ParseUnixRights(&rights[0])
	for number, fd := range fds {
		err = errors.Join(err, unix.Dup2(fd, number), unix.Close(fd))
	}
	// libcontainer takes this one for a file that the program is to get.
	unix.CloseOnExec(handoverFD)
	for variable := range strings.SplitSeq(string(message[:size-1]), "\x00") {
		name, value, _ := strings.Cut(variable, "=")
		err = errors.Join(err, os.Setenv(name, value))
	}
	return err
}

// answerAsNsexec passes over the parent's orders, which have all been carried
// out, and gives it the pid to go on with.
func answerAsNsexec(pid string) error {
	parent, err := strconv.Atoi(os.Getenv("_LIBCONTAINER_INITPIPE"))
	if err != nil {
		return err
	}
	header := make([]byte, unix.SizeofNlMsghdr)
	if size, _, err := unix.Recvfrom(parent, header, unix.MSG_WAITALL); size < len(header) {
		return errors.Join(io.ErrUnexpectedEOF, err)
	}
	if _, _, err := unix.Recvfrom(parent, make([]byte, int(binary.NativeEndian.Uint32(header))-len(header)), unix.MSG_WAITALL); err != nil {
		return err
	}
	// The parent reaps the first stage if that is its child, which PID 1 is not.
	_, err = unix.Write(parent, fmt.Appendf(nil, `{"stage1_pid":1,"stage2_pid":%s}`, pid))
	return err
}
