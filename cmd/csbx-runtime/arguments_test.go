package main

import (
	"strings"
	"testing"

	"github.com/urfave/cli/v2"
)

func TestFlagsMayFollowTheID(t *testing.T) {
	app := &cli.App{Flags: globalFlags, Commands: []*cli.Command{doCommand, execCommand, killCommand, psCommand, updateCommand}}
	for given, want := range map[string]string{
		"--root kill --debug kill job --all 9":  "--root kill --debug kill --all -- job 9",
		"update job --memory -1 --pids-limit=5": "update --memory -1 --pids-limit=5 -- job",
		"update -r - -- -job":                   "update -r - -- -job",
		"update job --memory":                   "update job --memory",
		"exec job ls -t":                        "exec job ls -t",
		"ps job -f":                             "ps job -f",
		"do make -e":                            "do make -e",
		"--root":                                "--root",
	} {
		if got := strings.Join(flagsFirst(app, strings.Fields("csbx-runtime "+given))[1:], " "); got != want {
			t.Errorf("%q became %q, want %q", given, got, want)
		}
	}
}
