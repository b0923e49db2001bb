package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var doCommand = &cli.Command{
	Name:      "do",
	Usage:     "run one command under c-build, on the host's toolchain and a throw-away view of the current folder",
	ArgsUsage: "-- COMMAND [ARGUMENT...]",
	Description: "Only what is written to a volume is kept.\n" +
		"Example: csbx-runtime do -v ./out:/out -- sh -c 'gcc -o /out/x x.c && /.csbx/run /out/x'",
	Flags: []cli.Flag{
		&cli.StringSliceFlag{Name: "volume", Aliases: []string{"v"}, Usage: "mount `HOST:GUEST[:ro]`; repeat it for more"},
		&cli.StringSliceFlag{Name: "env", Aliases: []string{"e"}, Usage: "set the variable `NAME=VALUE`; repeat it for more"},
		&cli.StringFlag{Name: "name", Usage: "call the container `ID`, for report (default: a random one)"},
	},
	Action: func(c *cli.Context) error {
		if c.NArg() == 0 {
			return errUsage(c)
		}
		runtime, err := newRuntime(c)
		if err != nil {
			return err
		}
		bundle, err := runtime.EnterCommandBundle(container.Command{
			Args: c.Args().Slice(), Env: c.StringSlice("env"), Volumes: c.StringSlice("volume"),
			Terminal: isTerminal(os.Stdin) && isTerminal(os.Stdout),
		})
		if err != nil {
			return err
		}
		if bundle.Withheld != "" {
			fmt.Fprintf(os.Stderr, "csbx-runtime: %s is not shared, so /work is empty; start in a project's folder, or use -v\n", bundle.Withheld)
		}
		// Only this thread sees the bundle, and exec makes it the whole process.
		global := os.Args[:len(os.Args)-c.Lineage()[1].NArg()]
		run := []string{"--profile", bundle.Profile, "run", "--bundle", bundle.Dir, "--", cmp.Or(c.String("name"), bundle.ID)}
		return os.NewSyscallError("exec", syscall.Exec("/proc/self/exe", slices.Concat(global, run), os.Environ()))
	},
}
