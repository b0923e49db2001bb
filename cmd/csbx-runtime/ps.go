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
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var psCommand = &cli.Command{
	Name:        "ps",
	Usage:       "list a container's processes on the host, such as its VMM; with --guest, list those in the VM",
	ArgsUsage:   "ID [PS OPTIONS]",
	Description: "Example: csbx-runtime ps job1 -eo pid,user,args",
	Flags: []cli.Flag{
		formatFlag,
		&cli.BoolFlag{Name: "guest", Usage: "list the workload's processes, with the ids that they have in the container"},
	},
	Action: onContainer(anyNumber, func(c *cli.Context, target *container.Container) error {
		asJSON, err := wantsJSON(c)
		if err != nil {
			return err
		}
		if c.Bool("guest") {
			return printGuestProcesses(c, target, asJSON)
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

func printGuestProcesses(c *cli.Context, target *container.Container, asJSON bool) error {
	if c.NArg() > 1 {
		return errors.New("--guest runs no ps, so nothing may follow the id; put --format json before it to pick fields")
	}
	processes, err := target.GuestProcesses(c.Context)
	if err != nil {
		return err
	}
	if asJSON {
		return indentedJSON().Encode(processes)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "UID\tPID\tPPID\tSTAT\tRSS\tTIME\tCMD")
	for _, p := range processes {
		fmt.Fprintf(table, "%d\t%d\t%d\t%s\t%d\t%.2f\t%s\n", p.UID, p.PID, p.Parent, p.State, p.ResidentBytes>>10, p.CPUSeconds, strings.Join(p.Args, " "))
	}
	return table.Flush()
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
