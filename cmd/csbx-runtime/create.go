package main

import (
	"errors"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var createCommand = &cli.Command{
	Name:        "create",
	Usage:       "create a container, but do not start its program",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime create --bundle ./bundle job1",
	Flags:       createFlags(),
	Action: func(c *cli.Context) error {
		created, _, err := create(c, false, c.String("create-from"))
		if err == nil {
			created.Close()
		}
		return err
	},
}

func createFlags(more ...cli.Flag) []cli.Flag {
	return processFlags(append([]cli.Flag{
		&cli.StringFlag{Name: "bundle", Aliases: []string{"b"}, Value: ".", Usage: "the `DIR` that holds config.json"},
		&cli.BoolFlag{Name: "no-pivot", Usage: "accepted for compatibility with runc; the guest always uses pivot_root"},
		&cli.BoolFlag{Name: "no-new-keyring", Usage: "do not give the container a session keyring of its own"},
	}, more...)...)
}

func create(c *cli.Context, foreground bool, checkpoint string) (*container.Container, *container.Process, error) {
	id, err := containerID(c, 0)
	if err != nil {
		return nil, nil, err
	}
	if c.String("rootless") == "true" {
		return nil, nil, errors.New("a rootless engine cannot start a VM's jail; use a rootful one")
	}
	io, err := processIO(c, foreground)
	if err != nil {
		return nil, nil, err
	}
	runtime, err := newRuntime(c)
	if err != nil {
		return nil, nil, err
	}
	// An interrupted creation is undone.
	ctx, stop := signal.NotifyContext(c.Context, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	return runtime.Create(ctx, id, container.CreateOptions{
		Bundle: c.String("bundle"), IO: io, NoNewKeyring: c.Bool("no-new-keyring"), Checkpoint: checkpoint,
	})
}
