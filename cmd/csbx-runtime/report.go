package main

import "github.com/urfave/cli/v2"

var reportCommand = &cli.Command{
	Name:        "report",
	Usage:       "print a JSON report of why a container stopped, even after it is deleted",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime report job1",
	Action: func(c *cli.Context) error {
		id, err := containerID(c, 0)
		if err != nil {
			return err
		}
		options := globalOptions(c)
		if !c.IsSet("root") {
			options.Root = "" // An engine has a root of its own, which its user need not know.
		}
		runtime, err := newRuntimeWith(options)
		if err != nil {
			return err
		}
		report, err := runtime.Report(id)
		if err != nil {
			return err
		}
		return indentedJSON().Encode(report)
	},
}
