package main

import (
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var featuresCommand = &cli.Command{
	Name:        "features",
	Usage:       "print what the runtime supports as JSON",
	Description: "Example: csbx-runtime features",
	Action: func(*cli.Context) error {
		return indentedJSON().Encode(container.Features())
	},
}
