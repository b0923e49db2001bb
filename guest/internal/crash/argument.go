package crash

import (
	"cmp"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// Argument names what a denied call was asked for, where a filter goes by that.
func Argument(call string, first, second uint32) string {
	switch call {
	case "socket", "socketpair":
		const typeMask = 0xf
		return cmp.Or(family(first), fmt.Sprint(first)) + ", " + cmp.Or(socketType(second&typeMask), fmt.Sprint(second&typeMask))
	case "clone":
		if first&unix.CLONE_UNTRACED != 0 {
			return protocol.LeakCheckFlag
		}
	case "prctl":
		return cmp.Or(prctlOption(first), fmt.Sprint(first))
	case "ioctl":
		return cmp.Or(map[uint32]string{unix.TIOCSTI: "TIOCSTI", unix.TIOCLINUX: "TIOCLINUX"}[second], fmt.Sprintf("%#x", second))
	}
	return ""
}

func family(number uint32) string {
	return map[uint32]string{
		unix.AF_UNIX: "AF_UNIX", unix.AF_INET: "AF_INET", unix.AF_INET6: "AF_INET6", unix.AF_NETLINK: "AF_NETLINK",
		unix.AF_PACKET: "AF_PACKET", unix.AF_VSOCK: "AF_VSOCK", unix.AF_ALG: "AF_ALG", unix.AF_XDP: "AF_XDP",
		unix.AF_BLUETOOTH: "AF_BLUETOOTH", unix.AF_CAN: "AF_CAN", unix.AF_KEY: "AF_KEY",
	}[number]
}

func socketType(number uint32) string {
	return map[uint32]string{
		unix.SOCK_STREAM: "SOCK_STREAM", unix.SOCK_DGRAM: "SOCK_DGRAM", unix.SOCK_RAW: "SOCK_RAW",
		unix.SOCK_SEQPACKET: "SOCK_SEQPACKET", unix.SOCK_PACKET: "SOCK_PACKET",
	}[number]
}

func prctlOption(number uint32) string {
	return map[uint32]string{
		unix.PR_SET_DUMPABLE: "PR_SET_DUMPABLE", unix.PR_SET_PTRACER: "PR_SET_PTRACER",
		unix.PR_SET_SECCOMP: "PR_SET_SECCOMP", unix.PR_SET_MM: "PR_SET_MM",
	}[number]
}
