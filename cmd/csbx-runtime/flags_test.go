package main

import (
	"os"
	"path/filepath"
	"regexp"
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

func TestTheReferenceNamesEverySubcommandAndFlag(t *testing.T) {
	pages, err := filepath.Glob("../../docs/reference/*.md")
	if err != nil {
		t.Fatal(err)
	}
	var reference []byte
	for _, page := range pages {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		reference = append(reference, text...)
	}
	want := func(name string) {
		if !regexp.MustCompile("`" + name + "[` =]").Match(reference) {
			t.Errorf("no page in docs/reference names %s", name)
		}
	}
	app := newApp()
	flags := app.VisibleFlags()
	for _, command := range app.VisibleCommands() {
		want(command.Name)
		flags = append(flags, command.VisibleFlags()...)
	}
	for _, flag := range flags {
		want("--" + flag.Names()[0])
	}
}
