package main

import (
	"encoding/json"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v2"
)

var listCommand = &cli.Command{
	Name:        "list",
	Usage:       "list the containers",
	Description: "Example: csbx-runtime list --format json",
	Flags: []cli.Flag{
		formatFlag,
		&cli.BoolFlag{Name: "quiet", Aliases: []string{"q"}, Usage: "print only the ids"},
	},
	Action: func(c *cli.Context) error {
		asJSON, err := wantsJSON(c)
		if err != nil {
			return err
		}
		runtime, err := newRuntime(c)
		if err != nil {
			return err
		}
		states, err := runtime.List()
		switch {
		case err != nil:
			return err
		case c.Bool("quiet"):
			for _, state := range states {
				fmt.Println(state.ID)
			}
			return nil
		case asJSON:
			var printed []printedState
			for _, state := range states {
				printed = append(printed, printable(state))
			}
			return json.NewEncoder(os.Stdout).Encode(printed)
		}
		table := tabwriter.NewWriter(os.Stdout, 12, 1, 3, ' ', 0)
		fmt.Fprintln(table, "ID\tPID\tSTATUS\tBUNDLE\tCREATED\tOWNER")
		for _, s := range states {
			fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%s\t%s\n", s.ID, s.Pid, s.Status, s.Bundle, s.Created.Format(time.RFC3339Nano), s.Owner)
		}
		return table.Flush()
	},
}
