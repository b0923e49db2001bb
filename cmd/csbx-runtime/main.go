// Command csbx-runtime is an OCI runtime with runc's command line, which runs
// each container in a microVM of its own.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

// exitStatus ends the program with a container's status, and says nothing.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// logFile is the file named by --log, if any.
var logFile *os.File

func main() {
	container.RunHelper()
	cli.VersionFlag = &cli.BoolFlag{Name: "version", Aliases: []string{"v"}, Usage: "print the version", DisableDefaultText: true}
	cli.VersionPrinter = printVersion
	app := newApp()
	os.Exit(conclude(app.Run(flagsFirst(app, os.Args))))
}

func newApp() *cli.App {
	app := &cli.App{
		Name:    "csbx-runtime",
		Usage:   "run OCI containers, each in a microVM of its own",
		Version: container.Version(),
		Flags:   globalFlags,
		Commands: []*cli.Command{
			checkCommand,
			checkpointCommand,
			completionCommand,
			cpCommand,
			createCommand,
			deleteCommand,
			diffCommand,
			doCommand,
			eventsCommand,
			execCommand,
			featuresCommand,
			installCommand,
			killCommand,
			listCommand,
			pauseCommand,
			profileCommand,
			psCommand,
			reportCommand,
			restoreCommand,
			resumeCommand,
			runCommand,
			specCommand,
			startCommand,
			stateCommand,
			updateCommand,
		},
		Before: setUpLog,
		Action: unknownVerb,
		// A comma belongs to an environment variable's value.
		DisableSliceFlagSeparator: true,
		HideHelpCommand:           true,
		OnUsageError:              usageError,
		ExitErrHandler:            func(*cli.Context, error) {},
	}
	for _, command := range app.Commands {
		// A container may be called "help".
		command.HideHelpCommand, command.OnUsageError = true, usageError
	}
	return app
}

var globalFlags = []cli.Flag{
	&cli.StringFlag{Name: "root", Value: container.DefaultRoot, Usage: "keep the state of containers in `DIR`"},
	&cli.StringFlag{Name: "log", Usage: "write the log to `FILE` instead of stderr"},
	&cli.StringFlag{Name: "log-format", Value: "text", Usage: "write the log as `text` or json"},
	&cli.BoolFlag{Name: "debug", Usage: "log more, and keep the guest's console and the VMM's log"},
	&cli.BoolFlag{Name: "systemd-cgroup", Usage: "let systemd make cgroups, whose paths are then slice:prefix:name"},
	&cli.StringFlag{Name: "rootless", Value: "auto", Usage: "accepted for compatibility with runc; `true` is refused"},
	&cli.StringFlag{Name: "config", Usage: "read settings from `FILE` (default: $CSBX_CONFIG, or /etc/csbx/config.toml)"},
	&cli.StringFlag{Name: "vmm", Usage: "run VMs on `NAME`: firecracker, or qemu for emulation (default: $CSBX_VMM, or firecracker)"},
	&cli.StringFlag{Name: "profile", Usage: "confine containers by `NAME` (c-build, c-run, c-debug) or by a profile file"},
	&cli.StringSliceFlag{Name: "allow-egress", KeepSpace: true, Usage: "let the guest reach only `HOST[:PORT]`; repeat it for more"},
	&cli.BoolFlag{Name: "warm-start", Value: true, Usage: "restore a snapshot instead of booting"},
	// Engines need a pid before they start a task, so the shim restores at create.
	// containerd's client for runc lets it add only global flags.
	&cli.StringFlag{Name: "create-from", Hidden: true},
}

func setUpLog(c *cli.Context) (err error) {
	if c.Bool("debug") {
		logrus.SetLevel(logrus.DebugLevel)
	}
	switch format := c.String("log-format"); format {
	case "text":
		logrus.SetFormatter(&logrus.TextFormatter{TimestampFormat: time.RFC3339Nano})
	case "json":
		logrus.SetFormatter(&logrus.JSONFormatter{TimestampFormat: time.RFC3339Nano})
	default:
		return fmt.Errorf("unknown log format %q; use text or json", format)
	}
	if path := c.String("log"); path != "" {
		if logFile, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644); err != nil {
			return err
		}
		logrus.SetOutput(logFile)
	}
	return nil
}

func unknownVerb(c *cli.Context) error {
	switch verb := c.Args().First(); verb {
	case "", "help":
		return cli.ShowAppHelp(c)
	default:
		return fmt.Errorf("unknown subcommand %q; did you mean %s? See csbx-runtime --help", verb, strings.TrimSuffix(
			strings.TrimPrefix(cli.SuggestCommand(c.App.Commands, verb), "Did you mean "), "?"))
	}
}

func usageError(c *cli.Context, err error, _ bool) error {
	return fmt.Errorf("%w; see %s --help", err, c.Command.HelpName)
}

// conclude reports an error, and returns the status to exit with.
func conclude(err error) int {
	if err == nil {
		return 0
	}
	status, hasStatus := errors.AsType[exitStatus](err)
	if !hasStatus {
		status = 1
	}
	if failure, ok := errors.AsType[execFailure](err); ok {
		status, err = execFailed, failure.error
	}
	if !hasStatus {
		printFailure(err)
	}
	return int(status)
}
