package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// Names inside the jail. They are the same for every VM, as a snapshot needs.
const (
	jailID      = "csbx"
	apiName     = "api.sock"
	vsockName   = "vsock.sock"
	diskName    = "scratch"
	modulesName = "modules"
)

// jailFile is a file of the host that is mounted into the jail.
type jailFile struct {
	name, source string
	writable     bool
}

// jail is a Firecracker process and its root directory.
type jail struct {
	root    string
	process *vmm.Process
}

// jailOf leads to the root of a running Firecracker.
func jailOf(pid int) *jail { return &jail{root: fmt.Sprintf("/proc/%d/root", pid)} }

// startJail runs the jailer, and returns when Firecracker's API listens.
//
// The SDK's own jailer command would move the VMM out of the container's
// cgroup. Given no cgroup and no network namespace, it stays in the caller's.
func (d Driver) startJail(ctx context.Context, config vmm.Config, files []jailFile) (*jail, error) {
	base, err := os.MkdirTemp(config.WorkDir, "jail")
	if err != nil {
		return nil, err
	}
	program, jailer, err := d.programs()
	if err == nil {
		program, err = filepath.EvalSymlinks(program)
	}
	if err != nil {
		return nil, err
	}
	j := &jail{root: filepath.Join(base, filepath.Base(program), jailID, "root")}
	if err := os.MkdirAll(j.root, 0o700); err != nil {
		return nil, err
	}
	for _, file := range files {
		if err := j.mount(file); err != nil {
			return nil, fmt.Errorf("put %s into the jail: %w", file.source, err)
		}
	}
	user := strconv.Itoa(config.User)
	cmd := exec.Command(jailer, "--id", jailID, "--uid", user, "--gid", user,
		"--exec-file", program, "--chroot-base-dir", base, "--", "--api-sock", apiName, "--level", "Error")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		// The jailer stays root for its own work, but keeps root's groups.
		Credential: &syscall.Credential{Groups: []uint32{}},
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
	}
	if j.process, err = vmm.StartProcess("Firecracker", cmd, config.Log); err != nil {
		return nil, err
	}
	return j, j.awaitAPI(ctx)
}

func (j *jail) mount(file jailFile) error {
	target := filepath.Join(j.root, file.name)
	if err := os.WriteFile(target, nil, 0o600); err != nil {
		return err
	}
	if err := unix.Mount(file.source, target, "", unix.MS_BIND, ""); err != nil || file.writable {
		return err
	}
	return unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "")
}

// awaitAPI polls, because a socket raises no event when it starts to listen.
func (j *jail) awaitAPI(ctx context.Context) error {
	for interval := 500 * time.Microsecond; ; interval += interval / 8 {
		if conn, err := j.dial(ctx, apiName); err == nil {
			return conn.Close()
		}
		select {
		case <-j.process.Done():
			return j.process.Err()
		case <-ctx.Done():
			return j.process.Abandon(ctx.Err())
		case <-time.After(interval):
		}
	}
}

// dial connects to a socket in the jail. It goes through a descriptor, since
// the path may be too long for a socket's address, and the VMM owns the directory.
func (j *jail) dial(ctx context.Context, name string) (*net.UnixConn, error) {
	socket, err := os.OpenFile(filepath.Join(j.root, name), unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	address := &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d", socket.Fd())}
	return new(net.Dialer).DialUnix(ctx, "unix", nil, address)
}

// moveOut moves a file that the VMM wrote to a directory outside of the jail.
func (j *jail) moveOut(name, dir string) error {
	from, err := os.OpenFile(filepath.Join(j.root, name), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer from.Close()
	return errors.Join(vmm.SaveSparse(filepath.Join(dir, name), from), os.Remove(from.Name()))
}

// openPort asks Firecracker to join conn to a port of the guest. It reads the
// answer a byte at a time, because the guest's own bytes follow directly.
func openPort(ctx context.Context, conn net.Conn, port protocol.Port) error {
	const maxAnswer = len("OK 4294967295\n")
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	if _, err := fmt.Fprintf(conn, "CONNECT %d\n", port); err != nil {
		return err
	}
	answer := ""
	for next := []byte{0}; next[0] != '\n' && len(answer) < maxAnswer; answer += string(next) {
		if _, err := io.ReadFull(conn, next); err != nil {
			return err
		}
	}
	if !strings.HasPrefix(answer, "OK ") || !strings.HasSuffix(answer, "\n") {
		return fmt.Errorf("unexpected answer %q", answer)
	}
	return nil
}
