package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

// execFailed is runc's status for a process that could not be started.
const execFailed = 255

// execFailure is an error that ends the program with execFailed.
type execFailure struct{ error }

var execCommand = &cli.Command{
	Name:        "exec",
	Usage:       "run another process in a container",
	ArgsUsage:   "ID COMMAND [ARGUMENT...]",
	Description: "Example: csbx-runtime exec --cwd /src job1 make test",
	Flags: append(processFlags(
		&cli.StringFlag{Name: "process", Aliases: []string{"p"}, Usage: "read the whole process from the JSON `FILE`"},
		&cli.BoolFlag{Name: "detach", Aliases: []string{"d"}, Usage: "return once the process runs"},
		&cli.BoolFlag{Name: "tty", Aliases: []string{"t"}, Usage: "give it a terminal"},
		&cli.StringFlag{Name: "cwd", Usage: "run it in `DIR`"},
		&cli.StringSliceFlag{Name: "env", Aliases: []string{"e"}, KeepSpace: true, Usage: "set `NAME=VALUE`"},
		&cli.StringFlag{Name: "user", Aliases: []string{"u"}, Usage: "run it as `USER[:GROUP]`, by number or by name"},
		&cli.UintSliceFlag{Name: "additional-gids", Aliases: []string{"g"}, Usage: "add the group `GID`"},
		&cli.StringSliceFlag{Name: "cap", Aliases: []string{"c"}, KeepSpace: true, Usage: "add the capability `NAME`"},
		&cli.BoolFlag{Name: "no-new-privs", Usage: "keep it from gaining privilege"},
		&cli.StringFlag{Name: "apparmor", Usage: "accepted for compatibility with runc; a custom `PROFILE` is refused"},
		&cli.StringFlag{Name: "process-label", Usage: "accepted for compatibility with runc; the SELinux `LABEL` is not applied in the guest"},
		&cli.StringFlag{Name: "cgroup", Usage: "run it in the child `PATH` of the container's cgroup in the guest"},
		&cli.BoolFlag{Name: "ignore-paused", Usage: "wait for a paused container, instead of failing"},
	), runFlags()...),
	Action: func(c *cli.Context) error {
		err := onContainer(anyNumber, execIn)(c)
		if _, ran := errors.AsType[exitStatus](err); err != nil && !ran {
			return execFailure{fmt.Errorf("exec failed: %w", err)}
		}
		return err
	},
}

func execIn(c *cli.Context, target *container.Container) error {
	spec, err := execSpec(c, target)
	if err != nil {
		return err
	}
	io, err := processIO(c, !c.Bool("detach"))
	if err != nil {
		return err
	}
	limits, err := runLimits(c)
	if err != nil {
		return err
	}
	report, err := createReport(c)
	if err != nil {
		return err
	}
	defer report.Close()
	process, err := target.Exec(c.Context, container.ExecOptions{
		Process: spec, IO: io, Cgroup: c.String("cgroup"), IgnorePaused: c.Bool("ignore-paused"), Limits: limits, Report: report,
	})
	if err != nil || !io.Foreground {
		return err
	}
	return await(process)
}

// execSpec reads the process from its file, or models it on the first one.
func execSpec(c *cli.Context, target *container.Container) (*specs.Process, error) {
	if path := c.String("process"); path != "" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return container.ReadProcess(path, file)
	}
	spec := target.Process()
	spec.Args, spec.Terminal, spec.ConsoleSize = c.Args().Tail(), c.Bool("tty"), nil
	if len(spec.Args) > 0 && spec.Args[0] == "--" {
		spec.Args = spec.Args[1:]
	}
	spec.Env = append(spec.Env, c.StringSlice("env")...)
	for name, field := range map[string]*string{"cwd": &spec.Cwd, "apparmor": &spec.ApparmorProfile, "process-label": &spec.SelinuxLabel} {
		if c.IsSet(name) {
			*field = c.String(name)
		}
	}
	if c.IsSet("no-new-privs") {
		spec.NoNewPrivileges = c.Bool("no-new-privs")
	}
	if name := c.String("user"); c.IsSet("user") && !setIDs(name, &spec.User) {
		account, err := target.LookUpUser(c.Context, name)
		if err != nil {
			return nil, err
		}
		account.Umask = spec.User.Umask
		spec.User = account
	}
	for _, gid := range c.UintSlice("additional-gids") {
		spec.User.AdditionalGids = append(spec.User.AdditionalGids, uint32(gid))
	}
	if added := c.StringSlice("cap"); len(added) > 0 {
		spec.Capabilities = withCapabilities(spec.Capabilities, added)
	}
	return &spec, nil
}

func withCapabilities(base *specs.LinuxCapabilities, added []string) *specs.LinuxCapabilities {
	var caps specs.LinuxCapabilities
	if base != nil {
		caps = *base
	}
	caps.Bounding = append(caps.Bounding, added...)
	caps.Permitted = append(caps.Permitted, added...)
	caps.Effective = append(caps.Effective, added...)
	// The inheritable set never grows (CVE-2022-29162), and bounds the ambient one.
	if len(caps.Inheritable) > 0 {
		caps.Ambient = append(caps.Ambient, added...)
	}
	return &caps
}

// setIDs takes UID[:GID] as runc does, which leaves the groups that it does not name.
func setIDs(text string, user *specs.User) bool {
	fields := []*uint32{&user.UID, &user.GID}
	for i, part := range strings.SplitN(text, ":", len(fields)) {
		id, err := strconv.ParseUint(part, 10, 32)
		if err != nil {
			return false
		}
		*fields[i] = uint32(id)
	}
	return true
}
