package main

import (
	"errors"

	"github.com/urfave/cli/v2"
)

var runCommand = &cli.Command{
	Name:        "run",
	Usage:       "create a container and start it",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime --profile c-build run --bundle ./bundle job1",
	Flags:       startFlags(),
	Action:      func(c *cli.Context) error { return run(c, "") },
}

func startFlags(more ...cli.Flag) []cli.Flag {
	return createFlags(append([]cli.Flag{
		&cli.BoolFlag{Name: "detach", Aliases: []string{"d"}, Usage: "return once the container runs"},
		&cli.BoolFlag{Name: "keep", Usage: "do not delete the container when it has stopped"},
		&cli.BoolFlag{Name: "no-subreaper", Usage: "accepted for compatibility with runc; the guest reaps its own orphans"},
	}, more...)...)
}

func run(c *cli.Context, checkpoint string) error {
	created, process, err := create(c, !c.Bool("detach"), checkpoint)
	if err != nil {
		return err
	}
	defer created.Close()
	if err := created.Start(c.Context); err != nil {
		return errors.Join(err, created.Delete(c.Context))
	}
	if c.Bool("detach") {
		return nil
	}
	err = await(process)
	if c.Bool("keep") {
		return err
	}
	if deleteErr := created.Delete(c.Context); deleteErr != nil {
		return deleteErr
	}
	return err
}
