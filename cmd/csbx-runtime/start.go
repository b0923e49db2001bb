package main

import (
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var startCommand = &cli.Command{
	Name:        "start",
	Usage:       "run the program of a created container",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime start job1",
	Action: onContainer(0, func(c *cli.Context, target *container.Container) error {
		return target.Start(c.Context)
	}),
}
