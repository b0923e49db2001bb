package main

import (
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var stateCommand = &cli.Command{
	Name:        "state",
	Usage:       "print the state of a container as JSON",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime state job1",
	Action: onContainer(0, func(_ *cli.Context, target *container.Container) error {
		return indentedJSON().Encode(target.State())
	}),
}
