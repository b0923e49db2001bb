package main

import (
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var resumeCommand = &cli.Command{
	Name:        "resume",
	Usage:       "thaw the processes of a paused container",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime resume job1",
	Action: onContainer(0, func(c *cli.Context, target *container.Container) error {
		return target.Resume(c.Context)
	}),
}
