package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/opencontainers/runc/libcontainer/utils"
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

func newRuntime(c *cli.Context) (*container.Runtime, error) { return newRuntimeWith(globalOptions(c)) }

func newRuntimeWith(options container.Options) (*container.Runtime, error) {
	// An engine waits for whatever holds a descriptor that it leaked, as a hook's daemon might.
	if err := utils.CloseExecFrom(3); err != nil {
		return nil, err
	}
	return container.NewRuntime(options)
}

// errUsage is for a verb that was given the wrong arguments.
func errUsage(c *cli.Context) error {
	return errors.New(strings.TrimSpace(fmt.Sprintf("usage: %s [options] %s", c.Command.HelpName, c.Command.ArgsUsage)))
}

// anyNumber lifts the limit on a verb's arguments.
const anyNumber = -1

// containerID returns a verb's first argument, which at most extra others follow.
func containerID(c *cli.Context, extra int) (string, error) {
	if c.NArg() == 0 || extra != anyNumber && c.NArg() > 1+extra {
		return "", errUsage(c)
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
