package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

// globalOptions returns the global flags. A verb may have a flag of the same
// name, so they are read from the outermost context.
func globalOptions(c *cli.Context) container.Options {
	for _, outer := range c.Lineage() {
		if outer.Command != nil {
			c = outer
		}
	}
	options := container.Options{
		Root: c.String("root"), SystemdCgroup: c.Bool("systemd-cgroup"), ConfigFile: c.String("config"),
		VMM: c.String("vmm"), Profile: c.String("profile"), Debug: c.Bool("debug"),
		Log: logFile, LogJSON: c.String("log-format") == "json",
	}
	if c.IsSet("allow-egress") {
		options.AllowEgress = c.StringSlice("allow-egress")
	}
	if c.IsSet("warm-start") {
		options.WarmStart = new(c.Bool("warm-start"))
	}
	return options
}

func newRuntime(c *cli.Context) (*container.Runtime, error) {
	return container.NewRuntime(globalOptions(c))
}

// anyNumber lifts the limit on a verb's arguments.
const anyNumber = -1

// containerID returns a verb's first argument, which at most extra others follow.
func containerID(c *cli.Context, extra int) (string, error) {
	if c.NArg() == 0 || extra != anyNumber && c.NArg() > 1+extra {
		return "", fmt.Errorf("usage: %s [options] %s", c.Command.HelpName, c.Command.ArgsUsage)
	}
	return c.Args().First(), nil
}

// onContainer makes the action of a verb whose first argument is a container.
func onContainer(extra int, action func(*cli.Context, *container.Container) error) cli.ActionFunc {
	return func(c *cli.Context) error {
		id, err := containerID(c, extra)
		if err != nil {
			return err
		}
		runtime, err := newRuntime(c)
		if err != nil {
			return err
		}
		target, err := runtime.Load(id)
		if err != nil {
			return err
		}
		defer target.Close()
		return action(c, target)
	}
}

// processFlags are those of every verb that starts a process.
func processFlags(more ...cli.Flag) []cli.Flag {
	return append([]cli.Flag{
		&cli.StringFlag{Name: "console-socket", Usage: "send the terminal's master to the Unix socket at `PATH`"},
		&cli.StringFlag{Name: "pidfd-socket", Usage: "send a pidfd of the process's stand-in to the Unix socket at `PATH`"},
		&cli.StringFlag{Name: "pid-file", Usage: "write the pid of the process's stand-in to `FILE`"},
		&cli.IntFlag{Name: "preserve-fds", Usage: "accepted for runc's sake; any `N` but 0 is refused"},
	}, more...)
}

func processIO(c *cli.Context, foreground bool) (container.IO, error) {
	if c.Int("preserve-fds") > 0 || os.Getenv("LISTEN_FDS") != "" && os.Getenv("LISTEN_PID") == fmt.Sprint(os.Getpid()) {
		return container.IO{}, errors.New("descriptors of the host (--preserve-fds, socket activation) cannot be used in a VM; use stdio, a mount or a published port")
	}
	return container.IO{
		Foreground: foreground, ConsoleSocket: c.String("console-socket"),
		PIDFile: c.String("pid-file"), PidfdSocket: c.String("pidfd-socket"),
	}, nil
}

// await waits for a process in the foreground, and makes its status the program's.
func await(process *container.Process) error {
	status, err := process.Wait()
	if err == nil && status != 0 {
		return exitStatus(status)
	}
	return err
}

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
