package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/setup"
)

var checkCommand = &cli.Command{
	Name:  "check",
	Usage: "test whether this host can run csbx by booting a guest, and say what to fix",
	Description: "The exit status is 1 if a check fails. A warning leaves it at 0.\n" +
		"Example: csbx-runtime check --json",
	Flags: []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print the results as JSON"}},
	Action: func(c *cli.Context) error {
		if c.NArg() > 0 {
			return errUsage(c)
		}
		summary := struct {
			OK     bool           `json:"ok"`
			Checks []setup.Result `json:"checks"`
		}{OK: true}
		for result := range setup.Check(c.Context, globalOptions(c)) {
			summary.OK = summary.OK && result.Status != setup.Failed
			summary.Checks = append(summary.Checks, result)
			if c.Bool("json") {
				continue
			}
			fmt.Printf("%-5s %-14s %s\n", result.Status, result.Name, result.Detail)
			if result.Remedy != "" {
				fmt.Printf("%-20s %s\n", "", result.Remedy)
			}
		}
		if c.Bool("json") {
			if err := indentedJSON().Encode(summary); err != nil {
				return err
			}
		}
		if !summary.OK {
			return exitStatus(1)
		}
		return nil
	},
}
