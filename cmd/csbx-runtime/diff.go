package main

import (
	"bufio"
	"fmt"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var diffCommand = &cli.Command{
	Name:        "diff",
	Usage:       "list the files that a container under a profile has added (A), changed (C) and deleted (D)",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime diff job1",
	Flags:       []cli.Flag{formatFlag},
	Action: onContainer(0, func(c *cli.Context, target *container.Container) error {
		asJSON, err := wantsJSON(c)
		if err != nil {
			return err
		}
		differences, err := target.Diff(c.Context)
		if err != nil {
			return err
		}
		if asJSON {
			return indentedJSON().Encode(differences)
		}
		out := bufio.NewWriter(os.Stdout)
		for _, d := range differences {
			fmt.Fprintln(out, d.Kind, d.Path)
		}
		return out.Flush()
	}),
}
