package main

import (
	"slices"
	"testing"

	"github.com/urfave/cli/v2"
)

func TestRepeatedFlagsKeepTheirValuesWhole(t *testing.T) {
	const value = " a,b "
	tried := 0
	for _, command := range append(newApp().Commands, &cli.Command{Flags: globalFlags}) {
		for _, flag := range command.Flags {
			if _, repeats := flag.(*cli.StringSliceFlag); !repeats {
				continue
			}
			app, name := newApp(), flag.Names()[0]
			app.Flags, app.Before, app.HideVersion = []cli.Flag{flag}, nil, true
			app.Action = func(c *cli.Context) error {
				if tried++; !slices.Equal(c.StringSlice(name), []string{value, value}) {
					t.Errorf("%s --%s: got %q", command.Name, name, c.StringSlice(name))
				}
				return nil
			}
			if err := app.Run([]string{"csbx-runtime", "--" + name, value, "--" + name + "=" + value}); err != nil {
				t.Error(err)
			}
		}
	}
	if tried == 0 {
		t.Error("no flag was tried")
	}
}
