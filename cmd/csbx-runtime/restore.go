package main

import "github.com/urfave/cli/v2"

var restoreCommand = &cli.Command{
	Name:        "restore",
	Usage:       "make a running container from a checkpoint, as often as you like",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime --profile c-build restore --detach --bundle ./bundle --image-path ./ready try1",
	Flags:       startFlags(imageFlags()...),
	Before:      refuseCRIUFlags,
	Action:      func(c *cli.Context) error { return run(c, imagePath(c)) },
}
