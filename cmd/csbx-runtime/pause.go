package main

import (
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var pauseCommand = &cli.Command{
	Name:        "pause",
	Usage:       "freeze the processes of a container",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime pause job1",
	Action: onContainer(0, func(c *cli.Context, target *container.Container) error {
		return target.Pause(c.Context)
	}),
}
