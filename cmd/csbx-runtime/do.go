package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var doCommand = &cli.Command{
	Name:      "do",
	Usage:     "run one command under c-build, on the host's toolchain and a throw-away view of the current folder",
	ArgsUsage: "-- COMMAND [ARGUMENT...]",
	Description: "What it writes is thrown away, but for --keep and volumes.\n" +
		"Example: csbx-runtime do --keep out -- sh -c 'gcc -o x x.c && /.csbx/run ./x'",
	Flags: append([]cli.Flag{
		&cli.StringSliceFlag{Name: "volume", Aliases: []string{"v"}, KeepSpace: true, Usage: "mount `HOST:GUEST[:ro]`; repeat it for more"},
		&cli.StringSliceFlag{Name: "env", Aliases: []string{"e"}, KeepSpace: true, Usage: "set the variable `NAME=VALUE`; repeat it for more"},
		&cli.StringSliceFlag{Name: "allow-egress", KeepSpace: true, Usage: "let it connect to `HOST[:PORT]`, from this host's network; repeat it for more"},
		&cli.StringFlag{Name: "name", Usage: "call the container `ID`, for exec and report (default: a random one)"},
		&cli.StringFlag{Name: "profile", Usage: "confine it by `NAME` (c-build, c-run, c-debug) or by a profile's file"},
		&cli.StringFlag{Name: "user", Aliases: []string{"u"}, Usage: "run it as `USER[:GROUP]`, by number or by the host's name (default: who called sudo)"},
		&cli.StringFlag{Name: "keep", Usage: "copy what it made or changed in /work to `DIR`"},
		&cli.BoolFlag{Name: "detach", Aliases: []string{"d"}, Usage: "print the id once it runs, and leave it, with no stdio, for exec and delete"},
		&cli.StringFlag{Name: "entered", Hidden: true},
	}, runFlags()...),
	Action: func(c *cli.Context) error {
		if c.NArg() == 0 {
			return errUsage(c)
		}
		options := globalOptions(c)
		pinned := options.Profile
		options.Profile = cmp.Or(c.String("profile"), pinned)
		options.AllowEgress, options.HostEgress = append(options.AllowEgress, c.StringSlice("allow-egress")...), true
		runtime, err := newRuntimeWith(options)
		switch {
		case err != nil:
			return err
		case c.IsSet("entered"):
			return runBundle(c, runtime)
		case pinned != "" && pinned != options.Profile:
			return fmt.Errorf("--profile is %s before the verb and %s after it; give one", pinned, options.Profile)
		}
		return enterBundle(c, runtime)
	},
}

// enterBundle makes the bundle, and starts this verb anew in its mount namespace.
func enterBundle(c *cli.Context, runtime *container.Runtime) error {
	for _, name := range []string{"profile", "user", "keep"} {
		// As from a variable that a script forgot to set.
		if c.IsSet(name) && c.String(name) == "" {
			return fmt.Errorf("--%s is empty; give it a value, or leave it out", name)
		}
	}
	if c.Bool("detach") && (c.IsSet("keep") || c.IsSet("report")) {
		return errors.New("--keep and --report wait for the command's end, and --detach does not; use a volume, or the verb report")
	}
	bundle, err := runtime.EnterCommandBundle(container.Command{
		Args: c.Args().Slice(), Env: c.StringSlice("env"), Volumes: c.StringSlice("volume"), User: c.String("user"),
		Terminal: !c.Bool("detach") && isTerminal(os.Stdin) && isTerminal(os.Stdout),
	})
	if err != nil {
		return err
	}
	if bundle.Withheld != "" {
		fmt.Fprintf(os.Stderr, "csbx-runtime: %s is not shared, so /work is empty; start in a project's folder, or use -v\n", bundle.Withheld)
	}
	// Only this thread sees the bundle, and exec makes it the whole process.
	afterVerb := len(os.Args) - c.Lineage()[1].NArg() + 1
	args := slices.Insert(os.Args, afterVerb, "--entered", bundle.ID+":"+bundle.Dir, "--profile", bundle.Profile)
	return os.NewSyscallError("exec", syscall.Exec("/proc/self/exe", args, os.Environ()))
}

// runBundle is the verb run, for a container that goes with its caller.
func runBundle(c *cli.Context, runtime *container.Runtime) error {
	id, dir, _ := strings.Cut(c.String("entered"), ":")
	id = cmp.Or(c.String("name"), id)
	options, err := commandOptions(c, dir)
	if err != nil {
		return err
	}
	result, err := createResultFile(c)
	if err != nil {
		return err
	}
	endWithCaller()
	untie, err := runtime.Tie(id)
	if err != nil {
		return err
	}
	defer untie()
	// An interrupted creation is undone.
	ctx, stop := signal.NotifyContext(c.Context, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	created, process, err := runtime.Create(ctx, id, options)
	stop()
	if err != nil {
		return err
	}
	defer created.Close()
	if c.Bool("detach") {
		if err := created.Start(c.Context); err != nil {
			return errors.Join(err, created.Delete(c.Context))
		}
		fmt.Println(id)
		return nil
	}
	err = runCreated(c, created, process)
	if result != nil {
		// Before the deletion, which frees the id for another container's report.
		report, reportErr := runtime.Report(id)
		if reportErr == nil {
			reportErr = result.write(report)
		}
		if reportErr != nil {
			err = alsoFailed(err, fmt.Errorf("--report: %w", reportErr))
		}
	}
	return cmp.Or(created.Delete(c.Context), err)
}

func commandOptions(c *cli.Context, dir string) (container.CreateOptions, error) {
	limits, err := runLimits(c)
	if err != nil || !c.Bool("detach") {
		return container.CreateOptions{Bundle: dir, Limits: limits, IO: container.IO{Foreground: true}, ShellStatus: true}, err
	}
	// A script that reads the id must see the end of the output.
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	return container.CreateOptions{Bundle: dir, Limits: limits, IO: container.IO{Stdin: null, Stdout: null, Stderr: null}}, err
}

func runCreated(c *cli.Context, created *container.Container, process *container.Process) (err error) {
	kept := func() (string, error) { return "", nil }
	if c.IsSet("keep") {
		if kept, err = created.Keep(c.Context, c.String("keep")); err != nil {
			return err
		}
	}
	if err := created.Start(c.Context); err != nil {
		return err
	}
	status := await(process)
	if _, ended := errors.AsType[exitStatus](status); status != nil && !ended {
		return status
	}
	leftOut, err := kept()
	if leftOut != "" {
		fmt.Fprintln(os.Stderr, "csbx-runtime: special files, and links that lead out of the folder, are not kept:", leftOut)
	}
	return alsoFailed(status, err)
}

// alsoFailed tells of a second failure, and leaves the status to the first.
func alsoFailed(first, second error) error {
	if first != nil && second != nil {
		printFailure(second)
	}
	return cmp.Or(first, second)
}
