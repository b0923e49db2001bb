package container

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"syscall"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/hostbundle"
)

// Command is a command to run on the host's toolchain and the current directory.
type Command = hostbundle.Command

// CommandBundle is a bundle made by [Runtime.EnterCommandBundle].
type CommandBundle = hostbundle.Bundle

// EnterCommandBundle makes a bundle that only the calling thread can see, and
// locks the goroutine to that thread. The caller goes on to exec the runtime,
// with [Options.HostEgress] if the command is to reach what its list allows.
func (r *Runtime) EnterCommandBundle(command Command) (*CommandBundle, error) {
	s, err := r.options.Settings()
	if err != nil {
		return nil, err
	}
	return hostbundle.Enter(command, s)
}

// EnterForkBundle is [Runtime.EnterCommandBundle] for a clone of the checkpoint in dir.
func (r *Runtime) EnterForkBundle(fork hostbundle.Fork, dir string) (*CommandBundle, error) {
	s, err := r.options.Settings()
	if err != nil {
		return nil, err
	}
	saved, err := checkpoint.Open(dir)
	if err != nil {
		return nil, err
	}
	defer saved.Close()
	if err := saved.CheckOwner(); err != nil {
		return nil, err
	}
	return hostbundle.EnterFork(fork, &saved.Manifest, s.DataDir)
}

// KeepRecipe lets a container from such a bundle be checkpointed. Only its creator
// can see the bundle, so that calls this.
func (c *Container) KeepRecipe() error {
	recipe, err := os.ReadFile(filepath.Join(c.entry.Bundle, checkpoint.RecipeFile))
	if err != nil {
		return err
	}
	return os.WriteFile(c.entry.Path(checkpoint.RecipeFile), recipe, 0o600)
}

// lacksRecipe tells whether nothing could make the container's bundle again.
func (c *Container) lacksRecipe() bool {
	_, err := os.Stat(c.entry.Path(checkpoint.RecipeFile))
	return err != nil && c.isOfDo()
}

func (c *Container) isOfDo() bool {
	// The reports are in the data directory that the container was made with.
	return c.entry.Bundle == hostbundle.Dir(filepath.Dir(c.entry.ReportDir))
}

// KillInGuest sends SIGKILL to all of the container's processes, and does not wait. Unlike
// [Container.Kill], it leaves the sandbox all the time that [Container.CopyChanges] takes.
func (c *Container) KillInGuest(ctx context.Context) error {
	if err := c.member.Signal(ctx, syscall.SIGKILL, true); err != nil && !errors.Is(err, ErrNotRunning) && !c.member.Ended(ctx) {
		return err
	}
	return nil
}
