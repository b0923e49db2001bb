package main

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/urfave/cli/v2"
)

var formatFlag = &cli.StringFlag{Name: "format", Aliases: []string{"f"}, Value: "table", Usage: "print a `table`, or json"}

func wantsJSON(c *cli.Context) (bool, error) {
	format := c.String("format")
	if format != "table" && format != "json" {
		return false, fmt.Errorf("unknown format %q; use table or json", format)
	}
	return format == "json", nil
}

func indentedJSON() *json.Encoder {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	return encoder
}
