package container

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/internal/steps"
)

// runCreateHooks runs the hooks that come before the guest sees the container.
// A createContainer hook is a program of the host, so of the container's
// namespaces it can enter only the one that is on the host.
func runCreateHooks(ctx context.Context, hooks specs.Hooks, rootfs string, state specs.State) error {
	if err := runHooks(ctx, "prestart", hooks.Prestart, state); err != nil { //nolint:staticcheck // Docker up to 27 makes its network in one.
		return err
	}
	if err := runHooks(ctx, "createRuntime", hooks.CreateRuntime, state); err != nil || len(hooks.CreateContainer) == 0 {
		return err
	}
	return network.Enter(fmt.Sprintf("/proc/%d/ns/net", state.Pid), func() error {
		// It starts in the root, as under runc. Only this thread, which then ends, moves there.
		if err := steps.InOrder(
			steps.To("leave the program's directory", func() error { return unix.Unshare(unix.CLONE_FS) }),
			steps.To("enter the container's root", func() error { return unix.Chdir(rootfs) }),
		); err != nil {
			return err
		}
		return runHooks(ctx, "createContainer", hooks.CreateContainer, state)
	})
}

// runPoststop cannot be interrupted, and its hooks outlive this process. The state
// has gone by then, so nothing would run them again.
func runPoststop(record *state.Container) error {
	return runHooks(context.Background(), poststop, record.Hooks.Poststop, record.OCI(specs.StateStopped))
}

const poststop = "poststop"

func runHooks(ctx context.Context, moment string, hooks []specs.Hook, state specs.State) error {
	for i, hook := range hooks {
		if err := runHook(ctx, hook, state, moment != poststop); err != nil {
			return fmt.Errorf("error running %s hook #%d: %s: %w", moment, i, hook.Path, err)
		}
	}
	return nil
}

// runHook runs a hook as runc does, and with its messages, but kills it when the
// context ends. It does not then wait for children that hold the hook's output.
func runHook(ctx context.Context, hook specs.Hook, state specs.State, endsWithCaller bool) error {
	input, err := json.Marshal(state)
	if err := cmp.Or(err, context.Cause(ctx)); err != nil {
		return err
	}
	if hook.Timeout != nil {
		var cancel context.CancelFunc
		timeout := time.Duration(*hook.Timeout) * time.Second
		ctx, cancel = context.WithTimeoutCause(ctx, timeout, fmt.Errorf("hook ran past specified timeout of %.1fs", timeout.Seconds()))
		defer cancel()
	}
	var stdout, stderr bytes.Buffer
	cmd := &exec.Cmd{Path: hook.Path, Args: hook.Args, Env: hook.Env, Stdin: bytes.NewReader(input), Stdout: &stdout, Stderr: &stderr}
	if endsWithCaller {
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
		runtime.LockOSThread() // The signal comes when the thread ends, not the process.
		defer runtime.UnlockOSThread()
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	select {
	case err := <-ended:
		if err != nil {
			return fmt.Errorf("%w, stdout: %s, stderr: %s", err, &stdout, &stderr)
		}
		return nil
	case <-ctx.Done():
		_ = cmd.Process.Kill() // It may just have ended.
		return context.Cause(ctx)
	}
}
