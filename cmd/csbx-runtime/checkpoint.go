package main

import (
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var checkpointCommand = &cli.Command{
	Name:        "checkpoint",
	Usage:       "save a running container, with its memory and its open files",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime checkpoint --leave-running --image-path ./ready job1",
	Flags: imageFlags(
		&cli.BoolFlag{Name: "leave-running", Usage: "keep the container, instead of deleting it"},
	),
	Before: refuseCRIUFlags,
	Action: onContainer(0, func(c *cli.Context, target *container.Container) error {
		ctx, stop := signal.NotifyContext(c.Context, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
		defer stop()
		return target.Checkpoint(ctx, container.CheckpointOptions{ImagePath: imagePath(c), LeaveRunning: c.Bool("leave-running")})
	}),
}
