package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var specCommand = &cli.Command{
	Name:        "spec",
	Usage:       "write a config.json that runs a shell in the directory rootfs",
	Description: "Example: csbx-runtime spec --bundle ./bundle",
	Flags: []cli.Flag{
		&cli.StringFlag{Name: "bundle", Aliases: []string{"b"}, Value: ".", Usage: "the `DIR` to write it in"},
		&cli.BoolFlag{Name: "rootless", Usage: "accepted for compatibility with runc, and refused"},
	},
	Action: func(c *cli.Context) error {
		if c.Bool("rootless") {
			return errors.New("csbx does not run rootless containers; leave out --rootless")
		}
		data, err := json.MarshalIndent(container.ExampleSpec(), "", "\t")
		if err != nil {
			return err
		}
		path := filepath.Join(c.String("bundle"), "config.json")
		flags := os.O_CREATE | os.O_EXCL
		if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && info.Size() == 0 {
			flags = syscall.O_NOFOLLOW // A spec that was killed, or met a full disk, leaves such a file.
		}
		file, err := os.OpenFile(path, os.O_WRONLY|flags, 0o666)
		if errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("%s exists; remove it first", path)
		}
		if err != nil {
			return err
		}
		_, err = file.Write(append(data, '\n'))
		return errors.Join(err, file.Close())
	},
}
