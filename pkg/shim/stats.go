package shim

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/opencontainers/cgroups"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/csbx/csbx/pkg/internal/failure"
)

// stats reads the container's cgroup in the guest.
func (c *container) stats(ctx context.Context) (*cgroups.Stats, error) {
	var output bytes.Buffer
	err := c.runtime.run(ctx, &output, "events", "--stats", c.id)
	if errors.Is(err, failure.NotRunning) || err != nil && c.isEnding() {
		// The guest has gone. Clients that list every task expect an answer all the same.
		return &cgroups.Stats{}, nil
	} else if err != nil {
		return nil, err
	}
	var event struct {
		Data struct {
			Cgroup cgroups.Stats `json:"cgroup"`
		} `json:"data"`
	}
	if err := json.Unmarshal(output.Bytes(), &event); err != nil {
		return nil, fmt.Errorf("parse the statistics of container %s: %w", c.id, err)
	}
	return &event.Data.Cgroup, nil
}

// metrics converts a guest's statistics, which are always cgroup v2's, to the
// type that matches the host's cgroups: clients read them by the host's rules.
// Block I/O is left out, since the guest's devices mean nothing on the host.
func metrics(stats *cgroups.Stats, oomKills uint64, unifiedHost bool) proto.Message {
	if unifiedHost {
		return metricsV2(stats, oomKills)
	}
	return metricsV1(stats, oomKills)
}

func metricsV2(stats *cgroups.Stats, oomKills uint64) *v2.Metrics {
	const nsPerUs = 1000
	usage, throttling, memory := stats.CpuStats.CpuUsage, stats.CpuStats.ThrottlingData, stats.MemoryStats

	// The message's fields are named after the keys of memory.stat.
	detail := &v2.MemoryStat{}
	message := detail.ProtoReflect()
	for key, value := range memory.Stats {
		if field := message.Descriptor().Fields().ByName(protoreflect.Name(key)); field != nil && field.Kind() == protoreflect.Uint64Kind {
			message.Set(field, protoreflect.ValueOfUint64(value))
		}
	}
	detail.Usage, detail.UsageLimit = memory.Usage.Usage, memory.Usage.Limit
	detail.SwapUsage, detail.SwapLimit = memory.SwapOnlyUsage.Usage, memory.SwapOnlyUsage.Limit

	return &v2.Metrics{
		Pids: &v2.PidsStat{Current: stats.PidsStats.Current, Limit: stats.PidsStats.Limit},
		CPU: &v2.CPUStat{
			UsageUsec:     usage.TotalUsage / nsPerUs,
			UserUsec:      usage.UsageInUsermode / nsPerUs,
			SystemUsec:    usage.UsageInKernelmode / nsPerUs,
			NrPeriods:     throttling.Periods,
			NrThrottled:   throttling.ThrottledPeriods,
			ThrottledUsec: throttling.ThrottledTime / nsPerUs,
		},
		Memory:       detail,
		MemoryEvents: &v2.MemoryEvents{Max: memory.Usage.Failcnt, Oom: oomKills, OomKill: oomKills},
		Io:           &v2.IOStat{},
	}
}

func metricsV1(stats *cgroups.Stats, oomKills uint64) *v1.Metrics {
	usage, throttling, memory := stats.CpuStats.CpuUsage, stats.CpuStats.ThrottlingData, stats.MemoryStats
	entry := func(data cgroups.MemoryData) *v1.MemoryEntry {
		return &v1.MemoryEntry{Usage: data.Usage, Max: data.MaxUsage, Limit: data.Limit, Failcnt: data.Failcnt}
	}
	// Every v2 counter includes the descendants, so it is also v1's total.
	stat := memory.Stats
	return &v1.Metrics{
		Pids: &v1.PidsStat{Current: stats.PidsStats.Current, Limit: stats.PidsStats.Limit},
		CPU: &v1.CPUStat{
			Usage: &v1.CPUUsage{Total: usage.TotalUsage, User: usage.UsageInUsermode, Kernel: usage.UsageInKernelmode},
			Throttling: &v1.Throttle{
				Periods:          throttling.Periods,
				ThrottledPeriods: throttling.ThrottledPeriods,
				ThrottledTime:    throttling.ThrottledTime,
			},
		},
		Memory: &v1.MemoryStat{
			Cache: stat["file"], TotalCache: stat["file"],
			RSS: stat["anon"], TotalRSS: stat["anon"],
			RSSHuge: stat["anon_thp"], TotalRSSHuge: stat["anon_thp"],
			MappedFile: stat["file_mapped"], TotalMappedFile: stat["file_mapped"],
			Dirty: stat["file_dirty"], TotalDirty: stat["file_dirty"],
			Writeback: stat["file_writeback"], TotalWriteback: stat["file_writeback"],
			PgFault: stat["pgfault"], TotalPgFault: stat["pgfault"],
			PgMajFault: stat["pgmajfault"], TotalPgMajFault: stat["pgmajfault"],
			InactiveAnon: stat["inactive_anon"], TotalInactiveAnon: stat["inactive_anon"],
			ActiveAnon: stat["active_anon"], TotalActiveAnon: stat["active_anon"],
			InactiveFile: stat["inactive_file"], TotalInactiveFile: stat["inactive_file"],
			ActiveFile: stat["active_file"], TotalActiveFile: stat["active_file"],
			Unevictable: stat["unevictable"], TotalUnevictable: stat["unevictable"],

			HierarchicalMemoryLimit: memory.Usage.Limit,
			HierarchicalSwapLimit:   memory.SwapUsage.Limit,

			Usage:     entry(memory.Usage),
			Swap:      entry(memory.SwapUsage),
			Kernel:    &v1.MemoryEntry{Usage: stat["kernel"]},
			KernelTCP: &v1.MemoryEntry{Usage: stat["sock"]},
		},
		MemoryOomControl: &v1.MemoryOomControl{OomKill: oomKills},
		Blkio:            &v1.BlkIOStat{},
	}
}
