package main

import (
	"bufio"
	"cmp"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/setup"
)

var installCommand = &cli.Command{
	Name:  "install",
	Usage: "register csbx with Docker, containerd and Podman, and offer to download Firecracker",
	Description: "It keeps a backup of each file that it changes, and restarts no daemon.\n" +
		"Example: csbx-runtime install --dry-run",
	Flags: []cli.Flag{
		&cli.BoolFlag{Name: "dry-run", Usage: "print the changes, and make none"},
		&cli.BoolFlag{Name: "default", Usage: "make csbx each engine's default runtime, BuildKit's steps included"},
		&cli.BoolFlag{Name: "undo", Usage: "take csbx out of the engines' configuration again"},
		&cli.BoolFlag{Name: "download", Usage: "download a missing Firecracker without asking"},
		&cli.StringFlag{Name: "firecracker-url", EnvVars: []string{"CSBX_FIRECRACKER_URL"}, Usage: "take the official release from the mirror at `URL`"},
		&cli.StringFlag{Name: "firecracker-version", EnvVars: []string{"CSBX_FIRECRACKER_VERSION"}, Usage: "install the release `VERSION`, also in the place of an older one"},
		&cli.StringFlag{Name: "firecracker-sha256", EnvVars: []string{"CSBX_FIRECRACKER_SHA256"}, Usage: "the `HASH` that the archive of that release must have"},
		&cli.StringFlag{Name: "vmm", Usage: "write `NAME` to /etc/csbx/config.toml: firecracker, or qemu for emulation"},
		// These are for the pods of deploy/.
		&cli.StringFlag{Name: "node", Hidden: true},
		&cli.StringFlag{Name: "pod", Hidden: true},
		&cli.BoolFlag{Name: "idle", Hidden: true},
	},
	Action: func(c *cli.Context) error {
		if c.NArg() > 0 {
			return errUsage(c)
		}
		// Engines would not pass these on, and containers would run without them.
		for _, flag := range []string{"config", "profile", "allow-egress", "warm-start"} {
			if c.IsSet(flag) {
				return fmt.Errorf("install does not hand --%s to the engines; put your settings in /etc/csbx/config.toml", flag)
			}
		}
		if c.Bool("idle") {
			// A DaemonSet's pod must keep running, and the image has no sleep.
			ctx, stop := signal.NotifyContext(c.Context, syscall.SIGTERM)
			defer stop()
			<-ctx.Done()
			return nil
		}
		var node *setup.NodeOptions
		if c.IsSet("node") {
			node = &setup.NodeOptions{Name: c.String("node"), PodUID: c.String("pod"), Settings: os.Getenv("CSBX_NODE_SETTINGS")}
		}
		return setup.Install(c.Context, setup.InstallOptions{
			DryRun: c.Bool("dry-run"), Undo: c.Bool("undo"), Default: c.Bool("default"), VMM: cmp.Or(c.String("vmm"), globalOptions(c).VMM),
			FirecrackerURL: c.String("firecracker-url"), Node: node, Output: os.Stdout,
			FirecrackerVersion: c.String("firecracker-version"), FirecrackerSHA256: c.String("firecracker-sha256"),
			Confirm: func(question string) bool { return c.Bool("download") || isTerminal(os.Stdin) && ask(question) },
		})
	},
}

func ask(question string) bool {
	fmt.Fprint(os.Stderr, question, " [y/N] ")
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n') // No answer is a no.
	answer = strings.ToLower(strings.TrimSpace(answer))
	return answer == "y" || answer == "yes"
}
