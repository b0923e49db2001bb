package main

import "github.com/urfave/cli/v2"

var restoreCommand = &cli.Command{
	Name:        "restore",
	Usage:       "start a new container from a checkpoint",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime --profile c-build restore --detach --bundle ./bundle --image-path ./ready try1",
	Flags:       startFlags(imageFlags()...),
	Before:      refuseCRIUFlags,
	Action:      func(c *cli.Context) error { return run(c, imagePath(c)) },
}
