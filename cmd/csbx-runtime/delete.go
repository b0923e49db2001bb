package main

import (
	"github.com/urfave/cli/v2"
)

var deleteCommand = &cli.Command{
	Name:        "delete",
	Usage:       "remove a container that has stopped",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime delete --force job1",
	Flags: []cli.Flag{
		&cli.BoolFlag{Name: "force", Aliases: []string{"f"}, Usage: "kill it first if it runs, and succeed if it is not there"},
	},
	Action: func(c *cli.Context) error {
		id, err := containerID(c, 0)
		if err != nil {
			return err
		}
		runtime, err := newRuntime(c)
		if err != nil {
			return err
		}
		return runtime.Delete(c.Context, id, c.Bool("force"))
	},
}
