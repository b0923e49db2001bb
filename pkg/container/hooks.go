package container

import (
	"fmt"
	"time"

	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/internal/steps"
)

// runCreateHooks runs the hooks that come before the guest sees the container.
// A createContainer hook is a program of the host, so of the container's
// namespaces it can enter only the one that is on the host.
func runCreateHooks(hooks specs.Hooks, rootfs string, state specs.State) error {
	if err := runHooks("prestart", hooks.Prestart, state); err != nil { //nolint:staticcheck // Docker up to 27 makes its network in one.
		return err
	}
	if err := runHooks("createRuntime", hooks.CreateRuntime, state); err != nil || len(hooks.CreateContainer) == 0 {
		return err
	}
	return network.Enter(fmt.Sprintf("/proc/%d/ns/net", state.Pid), func() error {
		// It starts in the root, as under runc. Only this thread, which then ends, moves there.
		if err := steps.InOrder(
			steps.To("leave the program's folder", func() error { return unix.Unshare(unix.CLONE_FS) }),
			steps.To("enter the container's root", func() error { return unix.Chdir(rootfs) }),
		); err != nil {
			return err
		}
		return runHooks("createContainer", hooks.CreateContainer, state)
	})
}

func runPoststop(record *state.Record) error {
	return runHooks("poststop", record.Hooks.Poststop, record.OCI(specs.StateStopped))
}

func runHooks(moment string, hooks []specs.Hook, state specs.State) error {
	for i, hook := range hooks {
		command := configs.Command{Path: hook.Path, Args: hook.Args, Env: hook.Env}
		if hook.Timeout != nil {
			command.Timeout = new(time.Duration(*hook.Timeout) * time.Second)
		}
		if err := command.Run(&state); err != nil {
			return fmt.Errorf("error running %s hook #%d: %s: %w", moment, i, hook.Path, err)
		}
	}
	return nil
}
