package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var psCommand = &cli.Command{
	Name:        "ps",
	Usage:       "list a container's processes on the host: its stand-ins, VMM and helpers",
	ArgsUsage:   "ID [PS OPTIONS]",
	Description: "Example: csbx-runtime ps job1 -eo pid,user,args",
	Flags: []cli.Flag{
		formatFlag,
	},
	Action: onContainer(anyNumber, func(c *cli.Context, target *container.Container) error {
		asJSON, err := wantsJSON(c)
		if err != nil {
			return err
		}
		pids, err := target.PIDs()
		if err != nil {
			return err
		}
		if asJSON {
			return json.NewEncoder(os.Stdout).Encode(pids)
		}
		options := c.Args().Tail()
		if len(options) == 0 {
			options = []string{"-ef"}
		}
		table, err := exec.CommandContext(c.Context, "ps", options...).CombinedOutput()
		if err != nil {
			return fmt.Errorf("run ps: %w: %s", err, table)
		}
		return printRows(string(table), pids)
	}),
}

// printRows prints the heading of a table from ps, and the rows of some pids.
func printRows(table string, pids []int) error {
	heading, rows, _ := strings.Cut(table, "\n")
	column := slices.Index(strings.Fields(heading), "PID")
	if column < 0 {
		return errors.New("the output of ps has no PID column; add pid to its options")
	}
	fmt.Println(heading)
	for row := range strings.Lines(rows) {
		if fields := strings.Fields(row); column < len(fields) {
			if pid, err := strconv.Atoi(fields[column]); err == nil && slices.Contains(pids, pid) {
				fmt.Print(row)
			}
		}
	}
	return nil
}
