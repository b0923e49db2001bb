package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/oneshot"
)

var doCommand = &cli.Command{
	Name:      "do",
	Usage:     "run one command under c-build, with the host's toolchain and a disposable view of the current directory",
	ArgsUsage: "-- COMMAND [ARGUMENT...]",
	Description: "What the command writes is discarded, except with --keep or in a volume. With --from, COMMAND may be left out.\n" +
		"Example: csbx-runtime do --keep out -- sh -c 'gcc -o x x.c && /.csbx/run ./x'",
	Flags: append([]cli.Flag{
		&cli.StringSliceFlag{Name: "volume", Aliases: []string{"v"}, KeepSpace: true, Usage: "mount `HOST:GUEST[:ro]`; repeat it for more"},
		&cli.StringSliceFlag{Name: "env", Aliases: []string{"e"}, KeepSpace: true, Usage: "set the variable `NAME=VALUE`; repeat it for more"},
		&cli.StringSliceFlag{Name: "allow-egress", KeepSpace: true, Usage: "let it connect to `HOST[:PORT]`, from this host's network; repeat it for more"},
		&cli.StringFlag{Name: "name", Usage: "call the container `ID`, for exec and report (default: a random one)"},
		&cli.StringFlag{Name: "profile", Usage: "confine it by `NAME` (c-build, c-run, c-debug) or by a profile file"},
		&cli.StringFlag{Name: "user", Aliases: []string{"u"}, Usage: "run it as `USER[:GROUP]`, by number or by the host's name (default: the user who called sudo)"},
		&cli.StringFlag{Name: "keep", Usage: "copy what it made or changed in /work to `DIR`"},
		&cli.StringFlag{Name: "from", Usage: "fork the checkpoint in `DIR`, and run the command there; without a command, resume the saved one"},
		&cli.BoolFlag{Name: "detach", Aliases: []string{"d"}, Usage: "print the id and return; the sandbox stays, with no stdio, until delete --force"},
	}, runFlags()...),
	Action: func(c *cli.Context) error {
		job, err := readJob(c)
		if err != nil {
			return err
		}
		status, err := oneshot.Run(c.Context, job)
		if status == 0 {
			return err
		}
		if err != nil {
			printFailure(err)
		}
		return exitStatus(status)
	},
}

func readJob(c *cli.Context) (job oneshot.Job, err error) {
	job = oneshot.Job{
		Command: container.Command{
			Args: c.Args().Slice(), Env: c.StringSlice("env"), Volumes: c.StringSlice("volume"), User: c.String("user"),
			Terminal: !c.Bool("detach") && isTerminal(os.Stdin) && isTerminal(os.Stdout),
		},
		Options: globalOptions(c), ID: c.String("name"), Detach: c.Bool("detach"), KeepDir: c.String("keep"), From: c.String("from"),
		OpenReport: func() (*os.File, error) { return createReport(c) }, Await: awaitStatus,
	}
	pinned := job.Options.Profile
	job.Options.Profile = cmp.Or(c.String("profile"), pinned)
	job.Options.AllowEgress = append(job.Options.AllowEgress, c.StringSlice("allow-egress")...)
	switch {
	case c.NArg() == 0 && !c.IsSet("from"):
		return job, errUsage(c)
	case pinned != "" && pinned != job.Options.Profile:
		return job, fmt.Errorf("--profile is %s before the subcommand and %s after it; give one", pinned, job.Options.Profile)
	case job.Detach && (c.IsSet("keep") || c.IsSet("report")):
		return job, errors.New("--keep and --report wait for the command's end, and --detach does not; use a volume, or the subcommand report")
	}
	for _, name := range []string{"profile", "user", "keep", "from"} {
		// As from a variable that a script forgot to set.
		if c.IsSet(name) && c.String(name) == "" {
			return job, fmt.Errorf("--%s is empty; give it a value, or leave it out", name)
		}
	}
	if job.Limits, err = runLimits(c); err != nil {
		return job, err
	}
	if c.NArg() == 0 && (job.Limits != container.Limits{} || job.User != "" || len(job.Env) > 0 && !job.Detach) {
		return job, errors.New("limits, --user and --env are for a command, and the saved one resumes unchanged; give a command, or leave them out")
	}
	return job, nil
}
