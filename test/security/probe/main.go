// Probe runs as a workload in a test's guest, and tries the ways from its
// container to the guest's own devices and to the agent's ports. It prints a
// line for each: "closed", or "OPEN". Given a command, it starts that as a child
// of its own parent instead.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// guarded names the streams, the disk, the console and the kernel's memory and log.
var guarded = regexp.MustCompile(`^(vport|vd|vsock|ttyS|hvc|mem$|port$|kmsg$|fuse$)`)

func main() {
	if commandLine, _ := os.ReadFile("/proc/cmdline"); !regexp.MustCompile(protocol.TransportVariable).Match(commandLine) {
		log.Fatal("this is not a guest of csbx")
	}
	if len(os.Args) > 1 {
		if _, err := syscall.ForkExec(os.Args[1], os.Args[1:], &syscall.ProcAttr{Sys: &syscall.SysProcAttr{Cloneflags: unix.CLONE_PARENT}}); err != nil {
			log.Fatal(err)
		}
		return
	}
	tryDevices("char", unix.S_IFCHR)
	tryDevices("block", unix.S_IFBLK)
	for _, port := range []protocol.Port{protocol.PortControl, protocol.PortFiles} {
		const guestCID = 3
		for _, cid := range []uint32{unix.VMADDR_CID_LOCAL, unix.VMADDR_CID_HOST, guestCID} {
			say(fmt.Sprintf("vsock %d:%d", cid, port), onVsock(unix.Connect, cid, port) == nil)
		}
		say(fmt.Sprintf("listener %d", port), errors.Is(onVsock(unix.Bind, unix.VMADDR_CID_ANY, port), unix.EADDRINUSE))
	}
}

func say(way string, open bool) {
	fmt.Println(map[bool]string{false: "closed", true: "OPEN"}[open], way)
}

func tryDevices(class string, mode uint32) {
	links, _ := filepath.Glob("/sys/dev/" + class + "/*")
	for _, link := range links {
		var major, minor uint32
		target, _ := os.Readlink(link)
		name := filepath.Base(target)
		if _, err := fmt.Sscanf(filepath.Base(link), "%d:%d", &major, &minor); err != nil || !guarded.MatchString(name) {
			continue
		}
		node := "/dev/probe-" + name
		err := unix.Mknod(node, mode|0o600, int(unix.Mkdev(major, minor)))
		if err == nil {
			_, err = unix.Open(node, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
		}
		// Any other error comes from the driver, which was then reached.
		say(name, !errors.Is(err, unix.EPERM))
	}
}

func onVsock(action func(int, unix.Sockaddr) error, cid uint32, port protocol.Port) error {
	fd, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return action(fd, &unix.SockaddrVM{CID: cid, Port: uint32(port)})
}
