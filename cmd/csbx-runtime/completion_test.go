package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/urfave/cli/v2"
)

func TestBashCompletion(t *testing.T) {
	app := &cli.App{Flags: globalFlags, Commands: []*cli.Command{checkCommand, doCommand, installCommand, killCommand, profileCommand}}
	script := bashScript(app) + `
		csbx-runtime() { echo job1; echo web; }
		COMP_WORDS=(csbx-runtime "$@") COMP_CWORD=$#
		_csbx_runtime
		echo "${COMPREPLY[*]}"`
	for typed, want := range map[string]string{
		"in":                            "install",
		"--vm":                          "--vmm",
		"--vmm q":                       "qemu",
		"--profile = c-r":               "c-run",
		"--root kill --debug ch":        "check",
		"--allow-egress host : 443 ki":  "kill",
		"--vmm = qemu install --d":      "--dry-run --default --download",
		"kill --all j":                  "job1",
		"kill job1 j":                   "",
		"profile s":                     "show seccomp",
		"do --name x -- gcc --v":        "",
		"--config in":                   "",
		"install --firecracker-url --d": "",
	} {
		output, err := exec.Command("bash", append([]string{"-c", script, "bash"}, strings.Fields(typed)...)...).CombinedOutput()
		if got := strings.TrimSpace(string(output)); err != nil || got != want {
			t.Errorf("%s: got %q, %v; want %q", typed, got, err, want)
		}
	}
}
