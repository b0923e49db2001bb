package shim

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"syscall"
	"time"

	"github.com/containerd/containerd/mount"
	"github.com/containerd/containerd/namespaces"
	"github.com/containerd/containerd/pkg/process"
	"github.com/containerd/containerd/runtime/v2/shim"
	runc "github.com/containerd/go-runc"
	"github.com/sirupsen/logrus"
)

const (
	// addressFile is where, in the bundle, a restarted daemon finds the shim's socket.
	addressFile = "address"
	// deletePatience leaves room in the 5 s after which the daemon kills "delete".
	deletePatience = 3500 * time.Millisecond
)

// manager implements the two short-lived calls of the binary, "start" and
// "delete". Both run in the bundle's folder.
type manager struct {
	name name
}

func (m manager) Name() string {
	return m.name.runtimeType()
}

// Start returns the address of the shim that serves the container: its pod's,
// if that is running, or else a new one. It leaves stdin alone, since what
// daemons send there differs by version; Create gets the options too.
func (m manager) Start(ctx context.Context, id string, opts shim.StartOpts) (string, error) {
	spec, err := readSpec(".")
	if err != nil {
		return "", err
	}
	address, err := shim.SocketAddress(ctx, opts.Address, m.group(id, spec.Annotations))
	if err != nil {
		return "", err
	}
	if err := shim.WriteAddress(addressFile, address); err != nil {
		return "", err
	}

	socket, err := shim.NewSocket(address)
	if shim.SocketEaddrinuse(err) {
		if shim.CanConnect(address) {
			return address, nil
		}
		if err := shim.RemoveSocket(address); err != nil {
			return "", fmt.Errorf("remove a dead shim's socket: %w", err)
		}
		socket, err = shim.NewSocket(address)
	}
	if err != nil {
		return "", fmt.Errorf("listen on %s: %w", address, err)
	}
	if err := spawnServer(ctx, id, opts, socket); err != nil {
		return "", errors.Join(err, socket.Close())
	}
	return address, nil
}

// group names the containers that share a shim. The shim's name is part of it,
// so that no annotation can hand a container to a shim with another profile.
func (m manager) group(id string, annotations map[string]string) string {
	if pod := annotations["io.kubernetes.cri.sandbox-id"]; pod != "" {
		id = pod
	}
	return path.Join(string(m.name), fmt.Sprintf("%x", id))
}

// spawnServer starts the long-lived shim, listening on socket.
func spawnServer(ctx context.Context, id string, opts shim.StartOpts, socket *net.UnixListener) error {
	namespace, err := namespaces.NamespaceRequired(ctx)
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	listener, err := socket.File()
	if err != nil {
		return err
	}
	defer listener.Close()

	cmd := exec.Command(self, "-namespace", namespace, "-id", id, "-address", opts.Address)
	cmd.Args[0] = os.Args[0] // The name may pin a profile.
	if opts.Debug {
		cmd.Args = append(cmd.Args, "-debug")
	}
	cmd.ExtraFiles = []*os.File{listener}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start the shim: %w", err)
	}
	if err := shim.AdjustOOMScore(cmd.Process.Pid); err != nil {
		return errors.Join(err, cmd.Process.Kill())
	}
	return nil
}

// Stop removes whatever a shim left of a container. The daemon calls it after
// every shim's end, orderly or not, so each step tolerates having nothing to do.
func (m manager) Stop(ctx context.Context, id string) (shim.StopStatus, error) {
	bundle, err := os.Getwd()
	if err != nil {
		return shim.StopStatus{}, err
	}
	if opts, ok := ctx.Value(shim.OptsKey{}).(shim.Opts); ok && opts.BundlePath != "" {
		bundle = opts.BundlePath
	}

	runtime, err := loadRuntime(bundle)
	if err == nil {
		err = forceDelete(ctx, runtime, id)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		logrus.WithError(err).Warnf("delete container %s", id)
	}
	// A plain unmount would spend seconds on a root that is still in use.
	if err := mount.UnmountRecursive(filepath.Join(bundle, "rootfs"), syscall.MNT_DETACH); err != nil {
		logrus.WithError(err).Warnf("unmount the root of container %s", id)
	}
	if address, err := shim.ReadAddress(filepath.Join(bundle, addressFile)); err == nil && !shim.CanConnect(address) {
		_ = shim.RemoveSocket(address) // A shim that ended in good order has removed it.
	}

	pid, _ := runc.ReadPidFile(filepath.Join(bundle, process.InitPidFile)) // Zero if it was never created.
	return shim.StopStatus{Pid: pid, ExitStatus: 128 + int(syscall.SIGKILL), ExitedAt: time.Now()}, nil
}

// forceDelete leaves a deletion that is slow, as on a loaded host or with a slow
// hook, to finish by itself. The daemon asks only once.
func forceDelete(ctx context.Context, runtime runtime, id string) error {
	client := runtime.client()
	client.PdeathSignal = 0
	result := make(chan error, 1)
	go func() { result <- client.Delete(context.WithoutCancel(ctx), id, &runc.DeleteOpts{Force: true}) }()
	select {
	case err := <-result:
		return err
	case <-time.After(deletePatience):
		return fmt.Errorf("it goes on in the background, after %v", deletePatience)
	}
}
