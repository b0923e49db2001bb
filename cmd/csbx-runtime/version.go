package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/setup"
)

// printVersion cannot fail, since engines call it to see that the runtime is there.
func printVersion(c *cli.Context) {
	guest, err := setup.GuestRelease(globalOptions(c))
	if err != nil {
		guest = "unknown; see csbx-runtime check"
	}
	fmt.Printf("%s version %s\nguest kernel: %s\n", c.App.Name, c.App.Version, guest)
}
