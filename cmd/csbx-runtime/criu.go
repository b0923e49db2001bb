package main

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/urfave/cli/v2"
)

// runc hands most flags of checkpoint and restore on to CRIU. Some only permit
// what a VM's snapshot holds anyway. The others have no meaning for one.
var (
	criuPermissions = []string{"tcp-established", "tcp-skip-in-flight", "ext-unix-sk", "shell-job", "file-locks", "link-remap"}
	criuSwitches    = []string{"pre-dump", "lazy-pages", "auto-dedup"}
	criuValues      = []string{"parent-path", "page-server", "status-fd", "lsm-profile", "lsm-mount-context"}
)

// imageFlags are those that checkpoint and restore share.
func imageFlags(more ...cli.Flag) []cli.Flag {
	const accepted = "accepted for compatibility with runc"
	flags := append([]cli.Flag{
		&cli.StringFlag{Name: "image-path", Value: "checkpoint", Usage: "the `DIR` that holds the checkpoint"},
	}, more...)
	flags = append(flags,
		&cli.StringFlag{Name: "work-path", Usage: accepted + "; nothing is written to `DIR`"},
		&cli.StringFlag{Name: "manage-cgroups-mode", Usage: accepted + " if `MODE` is soft or ignore"},
		&cli.StringSliceFlag{Name: "empty-ns", KeepSpace: true, Usage: accepted + " if `KIND` is network"},
	)
	for _, name := range criuPermissions {
		flags = append(flags, &cli.BoolFlag{Name: name, Usage: accepted, DisableDefaultText: true})
	}
	for _, name := range criuSwitches {
		flags = append(flags, &cli.BoolFlag{Name: name, Hidden: true})
	}
	for _, name := range criuValues {
		flags = append(flags, &cli.StringFlag{Name: name, Hidden: true})
	}
	return flags
}

func imagePath(c *cli.Context) string { return cmp.Or(c.String("image-path"), "checkpoint") }

func refuseCRIUFlags(c *cli.Context) error {
	var refused []string
	for _, name := range criuSwitches {
		if c.Bool(name) {
			refused = append(refused, name)
		}
	}
	for _, name := range criuValues {
		if c.String(name) != "" {
			refused = append(refused, name)
		}
	}
	if mode := c.String("manage-cgroups-mode"); !slices.Contains([]string{"", "soft", "ignore"}, mode) {
		refused = append(refused, "manage-cgroups-mode "+mode)
	}
	for _, kind := range c.StringSlice("empty-ns") {
		if kind != "network" {
			refused = append(refused, "empty-ns "+kind)
		}
	}
	if len(refused) > 0 {
		return fmt.Errorf("--%s needs CRIU, and a checkpoint of csbx's is a whole VM; leave it out", refused[0])
	}
	return nil
}
