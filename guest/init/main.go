// Init is the guest's PID 1. It prepares the system, starts the agent, and
// then only reaps orphans, so that it never races the agent's own waits.
//
// Under a second name it is the modprobe that the kernel calls.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/modules"
)

const (
	agentPath    = "/bin/agent"
	modprobePath = "/bin/modprobe"
	// openFiles is the limit that a process gets if its bundle sets none.
	openFiles = 1 << 20
)

func main() {
	if os.Args[0] == modprobePath {
		// The kernel passes "-q -- NAME", and takes only a status.
		if modules.Load(os.Args[len(os.Args)-1]) != nil || keepBinaryFormats() != nil {
			os.Exit(1)
		}
		return
	}
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "init: this program only runs as PID 1 of a csbx guest")
		os.Exit(1)
	}
	fmt.Println("csbx: init:", run())
	// Firecracker exits on a reboot, but not on a power-off.
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
}

func run() error {
	for _, step := range []func() error{switchRoot, mountSystem, loadModules, offerModules, keepBinaryFormats, tuneKernel} {
		if err := step(); err != nil {
			return err
		}
	}
	agent, err := startAgent()
	if err != nil {
		return fmt.Errorf("start the agent: %w", err)
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("wait: %w", err)
		}
		if pid == agent {
			return fmt.Errorf("the agent ended with wait status %#x", uint32(status))
		}
	}
}

// startAgent runs the agent from sealed memory. libcontainer re-executes it
// inside each container, and would otherwise make such a copy every time to
// keep it from being overwritten (CVE-2019-5736).
func startAgent() (int, error) {
	program, err := os.Open(agentPath)
	if err != nil {
		return 0, err
	}
	defer program.Close()
	fd, err := unix.MemfdCreate("agent", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return 0, err
	}
	sealed := os.NewFile(uintptr(fd), "agent")
	defer sealed.Close()
	if _, err := io.Copy(sealed, program); err != nil {
		return 0, err
	}
	const seals = unix.F_SEAL_SEAL | unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_WRITE
	if _, err := unix.FcntlInt(sealed.Fd(), unix.F_ADD_SEALS, seals); err != nil {
		return 0, err
	}
	if err := os.Remove(agentPath); err != nil {
		return 0, err
	}
	if err := syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: openFiles, Max: openFiles}); err != nil {
		return 0, err
	}
	// The kernel's default scales with memory, where an engine's service has none.
	if err := unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}); err != nil {
		return 0, err
	}
	return syscall.ForkExec(fmt.Sprintf("/proc/self/fd/%d", fd), []string{agentPath}, &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: []uintptr{0, 1, 2},
	})
}
