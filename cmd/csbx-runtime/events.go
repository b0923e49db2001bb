package main

import (
	"encoding/json"
	"errors"
	"os"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/types"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v2"

	"github.com/csbx/csbx/pkg/container"
)

var eventsCommand = &cli.Command{
	Name:        "events",
	Usage:       "print a container's OOM kills and its use of resources, from the guest's cgroup",
	ArgsUsage:   "ID",
	Description: "Example: csbx-runtime events --stats job1",
	Flags: []cli.Flag{
		&cli.DurationFlag{Name: "interval", Value: 5 * time.Second, Usage: "print the stats this often, or with 0 never"},
		&cli.BoolFlag{Name: "stats", Usage: "print the stats once, and exit"},
	},
	Action: onContainer(0, printEvents),
}

// event is a line of output, as runc prints it.
type event struct {
	Type string `json:"type"`
	ID   string `json:"id"`
	Data *stats `json:"data,omitempty"`
}

// stats is runc's summary, and the whole of what it summarises.
type stats struct {
	types.Stats
	Cgroup *cgroups.Stats `json:"cgroup"`
}

func printEvents(c *cli.Context, target *container.Container) error {
	state, interval := target.State(), c.Duration("interval")
	if interval < 0 {
		return errors.New("--interval cannot be negative")
	}
	if state.Status == specs.StateStopped && (interval > 0 || c.Bool("stats")) {
		return container.ErrNotRunning
	}
	output := json.NewEncoder(os.Stdout)
	printStats := func() error {
		cgroup, err := target.Stats(c.Context)
		if err != nil {
			return err
		}
		return output.Encode(event{Type: "stats", ID: state.ID, Data: summarise(cgroup)})
	}
	if c.Bool("stats") {
		return printStats()
	}
	kills, stopped := make(chan struct{}), make(chan error)
	go func() { stopped <- target.FollowOOM(c.Context, func() { kills <- struct{}{} }) }()
	for ticks := time.Tick(interval); ; {
		select {
		case err := <-stopped:
			return err
		case <-kills:
			if err := output.Encode(event{Type: "oom", ID: state.ID}); err != nil {
				return err
			}
		case <-ticks:
			if err := printStats(); err != nil {
				logrus.Debugf("read the stats: %v", err) // The container may be ending.
			}
		}
	}
}

func summarise(cgroup *cgroups.Stats) *stats {
	s := &stats{Cgroup: cgroup}
	cpu, memory := cgroup.CpuStats, cgroup.MemoryStats
	entry := func(data cgroups.MemoryData) types.MemoryEntry {
		return types.MemoryEntry{Limit: data.Limit, Usage: data.Usage, Max: data.MaxUsage, Failcnt: data.Failcnt}
	}
	entries := func(all []cgroups.BlkioStatEntry) (converted []types.BlkioEntry) {
		for _, one := range all {
			converted = append(converted, types.BlkioEntry(one))
		}
		return converted
	}
	s.CPU = types.Cpu{
		Usage: types.CpuUsage{Total: cpu.CpuUsage.TotalUsage, Kernel: cpu.CpuUsage.UsageInKernelmode, User: cpu.CpuUsage.UsageInUsermode},
		Throttling: types.Throttling{
			Periods: cpu.ThrottlingData.Periods, ThrottledPeriods: cpu.ThrottlingData.ThrottledPeriods, ThrottledTime: cpu.ThrottlingData.ThrottledTime,
		},
		PSI: cpu.PSI,
	}
	s.Memory = types.Memory{Cache: memory.Cache, Usage: entry(memory.Usage), Swap: entry(memory.SwapUsage), Raw: memory.Stats, PSI: memory.PSI}
	s.Pids = types.Pids{Current: cgroup.PidsStats.Current, Limit: cgroup.PidsStats.Limit}
	s.Blkio = types.Blkio{
		IoServiceBytesRecursive: entries(cgroup.BlkioStats.IoServiceBytesRecursive),
		IoServicedRecursive:     entries(cgroup.BlkioStats.IoServicedRecursive),
		PSI:                     cgroup.BlkioStats.PSI,
	}
	return s
}
