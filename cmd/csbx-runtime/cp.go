package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/protocol/units"
)

var cpCommand = &cli.Command{
	Name:      "cp",
	Usage:     "copy files into or out of a container, including those that only its guest has",
	ArgsUsage: "ID:PATH DEST | SRC ID:PATH",
	Description: "The rules are those of `docker cp`. End a directory's path with /. to copy only its contents.\n" +
		"Example: csbx-runtime cp job1:/work/build ./build",
	Flags: []cli.Flag{
		&cli.BoolFlag{Name: "follow-link", Aliases: []string{"L"}, Usage: "if the source is a link, copy its target"},
		&cli.StringFlag{Name: "max-size", Usage: "write at most `SIZE` on the host (default: half of the free space on that disk)"},
	},
	Action: func(c *cli.Context) error {
		if c.NArg() != 2 {
			return errUsage(c)
		}
		order, err := parseCopy(c.Args().Get(0), c.Args().Get(1))
		if err != nil {
			return err
		}
		options := container.CopyOptions{FollowLink: c.Bool("follow-link")}
		if text := c.String("max-size"); c.IsSet("max-size") {
			if options.MaxBytes, err = units.ParseSize(text); err != nil || options.MaxBytes <= 0 || order.inward {
				return fmt.Errorf("--max-size %s: it takes a size such as 100MiB, and is for a copy out of a container", text)
			}
		}
		return order.carryOut(c, options)
	},
}

// copyOrder is what the two operands of cp say.
type copyOrder struct {
	id, source, dest string
	inward           bool
}

func parseCopy(source, dest string) (copyOrder, error) {
	from, source := splitOperand(source)
	to, dest := splitOperand(dest)
	switch {
	case (from == "") == (to == ""):
		return copyOrder{}, errors.New("exactly one of the two paths must be ID:PATH; begin a path of the host that has a colon with ./")
	case source == "" || dest == "":
		return copyOrder{}, errors.New("a path is empty; write / for a container's root, or . for the current directory")
	case from == "" && source == "-" || to == "" && dest == "-":
		return copyOrder{}, errors.New("cp does not read or write a tar stream; name a file or a directory, or write ./- for one of that name")
	}
	return copyOrder{id: from + to, source: source, dest: dest, inward: to != ""}, nil
}

// splitOperand returns no id for a path of the host.
func splitOperand(operand string) (id, path string) {
	id, path, found := strings.Cut(operand, ":")
	if !found || id == "" || strings.Contains(id, "/") {
		return "", operand
	}
	return id, path
}

func (o copyOrder) carryOut(c *cli.Context, options container.CopyOptions) error {
	runtime, err := newRuntime(c)
	if err != nil {
		return err
	}
	target, err := runtime.Load(o.id)
	if err != nil {
		return err
	}
	defer target.Close()
	// So that an interrupted copy removes its half-written file.
	ctx, stop := signal.NotifyContext(c.Context, unix.SIGINT, unix.SIGTERM)
	defer stop()
	copyFiles := target.CopyOut
	if o.inward {
		copyFiles = target.CopyIn
	}
	leftOut, err := copyFiles(ctx, o.source, o.dest, options)
	if leftOut != "" {
		fmt.Fprintln(os.Stderr, "csbx: devices, FIFOs, sockets and the kernel's files are not copied:", leftOut)
	}
	if err != nil {
		return fmt.Errorf("copy %s to %s: %w", c.Args().Get(0), c.Args().Get(1), err)
	}
	return nil
}
