package main

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/container"
)

var killCommand = &cli.Command{
	Name:        "kill",
	Usage:       "send a signal to a container; the default is TERM",
	ArgsUsage:   "ID [SIGNAL]",
	Description: "Example: csbx-runtime kill job1 KILL",
	Flags: []cli.Flag{
		&cli.BoolFlag{Name: "all", Aliases: []string{"a"}, Usage: "signal every process of the container"},
	},
	Action: onContainer(1, func(c *cli.Context, target *container.Container) error {
		signal, err := parseSignal(cmp.Or(c.Args().Get(1), "TERM"))
		if err != nil {
			return err
		}
		return target.Kill(c.Context, signal, c.Bool("all"))
	}),
}

func parseSignal(text string) (unix.Signal, error) {
	const lastSignal = 64
	if number, err := strconv.Atoi(text); err == nil && number >= 0 && number <= lastSignal {
		return unix.Signal(number), nil
	}
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG")); signal != 0 {
		return signal, nil
	}
	return 0, fmt.Errorf("unknown signal %q; use a name such as TERM, or a number up to %d", text, lastSignal)
}
