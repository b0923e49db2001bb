package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/protocol"
)

var limitFlags = []struct {
	limit protocol.Limit
	usage string
}{
	{protocol.LimitCPUTime, "stop it when its processes together have used `TIME` of CPU, such as 500ms"},
	{protocol.LimitWallClock, "stop it after `TIME`"},
	{protocol.LimitMemory, "stop it if its processes together need more than `SIZE`, such as 64MiB"},
	{protocol.LimitOutput, "stop it if it writes more than `SIZE` to stdout and stderr together"},
}

// runFlags are a run's limits, and the place for its result.
func runFlags() (flags []cli.Flag) {
	for _, flag := range limitFlags {
		flags = append(flags, &cli.StringFlag{Name: string(flag.limit), Usage: flag.usage})
	}
	return append(flags, &cli.StringFlag{Name: "report", Usage: "write its result to `FILE`, as JSON"})
}

func runLimits(c *cli.Context) (limits container.Limits, err error) {
	for _, flag := range limitFlags {
		if name := string(flag.limit); c.IsSet(name) {
			if err := limits.Set(flag.limit, c.String(name)); err != nil {
				return limits, err
			}
		}
	}
	return limits, nil
}

// createReport returns the file that --report names, emptied, or nil if there is
// none. It may lie in a volume, where a workload can leave a symlink for root.
func createReport(c *cli.Context) (*os.File, error) {
	if !c.IsSet("report") {
		return nil, nil
	}
	path, flags := c.String("report"), os.O_TRUNC|syscall.O_NOFOLLOW
	if dir := filepath.Dir(path); dir == "/dev" || dir == "/dev/fd" || strings.HasPrefix(dir, "/proc/self/fd") {
		flags = os.O_APPEND
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|flags, 0o666)
	if errors.Is(err, syscall.ELOOP) {
		return nil, fmt.Errorf("--report %s is a symbolic link; name the file itself", path)
	} else if err != nil {
		return nil, fmt.Errorf("--report: %w", err)
	}
	return file, nil
}
