package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/docker/go-units"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var updateCommand = &cli.Command{
	Name:        "update",
	Usage:       "change the limits of a container, within the size of its VM, or narrow its egress list",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime update --memory 200m --pids-limit 50 job1",
	Flags: []cli.Flag{
		&cli.StringFlag{Name: "resources", Aliases: []string{"r"}, Usage: "read all limits from the JSON `FILE`, or - for stdin"},
		&cli.StringSliceFlag{Name: "allow-egress", KeepSpace: true, Usage: "narrow the sandbox's egress list to `HOST[:PORT]`, repeated for more, or with '' to nothing"},
		&cli.StringFlag{Name: "memory", Usage: "limit memory to `SIZE`, or -1 for no limit"},
		&cli.StringFlag{Name: "memory-reservation", Usage: "protect `SIZE` of memory from reclaim"},
		&cli.StringFlag{Name: "memory-swap", Usage: "limit memory and swap together to `SIZE`"},
		&cli.Int64Flag{Name: "pids-limit", Usage: "limit processes and threads to `N`, or -1 for no limit"},
		&cli.Int64Flag{Name: "cpu-quota", Usage: "allow `MICROSECONDS` of CPU time in each period"},
		&cli.Uint64Flag{Name: "cpu-period", Usage: "make the period `MICROSECONDS` long"},
		&cli.Uint64Flag{Name: "cpu-burst", Usage: "let `MICROSECONDS` of unused quota be spent later"},
		&cli.Uint64Flag{Name: "cpu-share", Usage: "weigh its CPU time by `N` against others'"},
		&cli.Int64Flag{Name: "cpu-idle", Usage: "with `1`, run it only when nothing else wants the CPU"},
		&cli.Int64Flag{Name: "cpu-rt-runtime", Usage: "allow the VM `MICROSECONDS` of real-time scheduling in each period"},
		&cli.Uint64Flag{Name: "cpu-rt-period", Usage: "make the real-time period `MICROSECONDS` long"},
		&cli.StringFlag{Name: "cpuset-cpus", Usage: "run the VM on the host's `CPUS`"},
		&cli.StringFlag{Name: "cpuset-mems", Usage: "keep the VM on the host's memory `NODES`"},
		&cli.UintFlag{Name: "blkio-weight", Usage: "weigh the VM's block I/O by `N`, from 10 to 1000"},
		// The kernel has dropped these, and runc ignores them too.
		&cli.StringFlag{Name: "kernel-memory", Hidden: true},
		&cli.StringFlag{Name: "kernel-memory-tcp", Hidden: true},
		&cli.StringFlag{Name: "l3-cache-schema", Hidden: true},
		&cli.StringFlag{Name: "mem-bw-schema", Hidden: true},
	},
	Action: onContainer(0, func(c *cli.Context, target *container.Container) error {
		if c.IsSet("l3-cache-schema") || c.IsSet("mem-bw-schema") {
			return errors.New("the Intel RDT schemas cannot be used in a VM; leave them out")
		}
		resources, err := readResources(c)
		if err != nil {
			return err
		}
		if c.IsSet("allow-egress") {
			allow := c.StringSlice("allow-egress")
			if slices.Equal(allow, []string{""}) {
				allow = nil
			}
			if err := target.NarrowEgress(c.Context, allow); err != nil || len(c.LocalFlagNames()) == 1 {
				return err
			}
		}
		return target.Update(c.Context, *resources)
	}),
}

func readResources(c *cli.Context) (*specs.LinuxResources, error) {
	switch path := c.String("resources"); path {
	case "":
		return resourcesFromFlags(c)
	case "-":
		return container.ReadResources("stdin", os.Stdin)
	default:
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return container.ReadResources(path, file)
	}
}

func resourcesFromFlags(c *cli.Context) (*specs.LinuxResources, error) {
	memory := &specs.LinuxMemory{}
	for name, field := range map[string]**int64{"memory": &memory.Limit, "memory-reservation": &memory.Reservation, "memory-swap": &memory.Swap} {
		switch text := c.String(name); text {
		case "":
		case "-1":
			*field = new(int64(-1))
		default:
			size, err := units.RAMInBytes(text)
			if err != nil {
				return nil, fmt.Errorf("--%s %q is not a size; write it as 512m or 2g", name, text)
			}
			*field = &size
		}
	}
	return &specs.LinuxResources{
		Memory: memory,
		CPU: &specs.LinuxCPU{
			Quota: ifSet(c, "cpu-quota", c.Int64), Period: ifSet(c, "cpu-period", c.Uint64),
			Burst: ifSet(c, "cpu-burst", c.Uint64), Shares: ifSet(c, "cpu-share", c.Uint64), Idle: ifSet(c, "cpu-idle", c.Int64),
			RealtimeRuntime: ifSet(c, "cpu-rt-runtime", c.Int64), RealtimePeriod: ifSet(c, "cpu-rt-period", c.Uint64),
			Cpus: c.String("cpuset-cpus"), Mems: c.String("cpuset-mems"),
		},
		Pids:    &specs.LinuxPids{Limit: ifSet(c, "pids-limit", c.Int64)},
		BlockIO: &specs.LinuxBlockIO{Weight: new(uint16(min(c.Uint("blkio-weight"), math.MaxUint16)))},
	}, nil
}

func ifSet[Value int64 | uint64](c *cli.Context, name string, get func(string) Value) *Value {
	if !c.IsSet(name) {
		return nil
	}
	return new(get(name))
}
