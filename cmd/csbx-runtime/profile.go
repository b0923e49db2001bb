package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var profileCommand = &cli.Command{
	Name:        "profile",
	Usage:       "list, check and export the profiles for untrusted C",
	Description: "Example: csbx-runtime profile seccomp c-build >c-build.json",
	Action: func(c *cli.Context) error {
		return fmt.Errorf("usage: %s list | show NAME|FILE | seccomp NAME|FILE", c.Command.HelpName)
	},
	Subcommands: []*cli.Command{
		{
			Name:  "list",
			Usage: "list the built-in profiles, narrowest first",
			Action: func(*cli.Context) error {
				_, err := fmt.Println(strings.Join(container.ProfileNames(), "\n"))
				return err
			},
		},
		onProfile("show", "check a profile and print it", func(name string) error {
			text, err := container.ProfileText(name)
			if err == nil {
				_, err = os.Stdout.Write(text)
			}
			return err
		}),
		onProfile("seccomp", "print a profile's system calls for --security-opt seccomp=", func(name string) error {
			list, err := container.ProfileSeccomp(name)
			if err != nil {
				return err
			}
			return indentedJSON().Encode(list)
		}),
	},
}

func onProfile(verb, usage string, action func(nameOrPath string) error) *cli.Command {
	return &cli.Command{
		Name: verb, Usage: usage, ArgsUsage: "NAME|FILE", HideHelpCommand: true, OnUsageError: usageError,
		Action: func(c *cli.Context) error {
			if c.NArg() != 1 {
				return errUsage(c)
			}
			return action(c.Args().First())
		},
	}
}
