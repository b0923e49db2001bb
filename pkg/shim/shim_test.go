package shim

import (
	"slices"
	"strings"
	"testing"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/protobuf"
	runc "github.com/containerd/go-runc"
	"github.com/opencontainers/cgroups"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"
)

func encode(t *testing.T, message proto.Message) *anypb.Any {
	t.Helper()
	encoded, err := protobuf.MarshalAnyToProto(message)
	check(t, err)
	return encoded
}

func TestNameAndOptionsChooseFlags(t *testing.T) {
	const root = "--root /run/containerd/csbx/moby"
	for _, test := range []struct {
		argv0   string
		options *anypb.Any
		want    string
	}{
		{"/usr/bin/containerd-shim-csbx-v2", nil, root},
		{"renamed", &anypb.Any{}, root},
		{"/usr/bin/containerd-shim-csbx-c-build-v2", nil, root + " --profile c-build"},
		{"containerd-shim-csbx-v2", encode(t, &runtimeoptions.Options{ConfigPath: "/a.toml"}), root + " --config /a.toml"},
		{"containerd-shim-csbx-c-run-v2", encode(t, &runtimeoptions.Options{ConfigPath: "/a.toml"}), root + " --config /a.toml --profile c-run"},
		{"containerd-shim-csbx-v2", encode(t, &runcoptions.Options{Root: "/r", SystemdCgroup: true}), "--root /r/moby --systemd-cgroup"},
	} {
		opts, err := parseOptions(test.options)
		check(t, err)
		if got := globalFlags(nameOf(test.argv0), "moby", opts); !slices.Equal(got, strings.Fields(test.want)) {
			t.Errorf("%s with %v: flags %q, want %q", test.argv0, test.options, got, test.want)
		}
	}
}

func TestOptionsThatWouldBeLostAreRefused(t *testing.T) {
	for _, encoded := range []*anypb.Any{
		{TypeUrl: "example.Options"},
		{TypeUrl: "runtimeoptions.v1.Options", Value: []byte{0xff}},
		encode(t, &emptypb.Empty{}),
		encode(t, &runtimeoptions.Options{ConfigPath: "relative.toml"}),
		encode(t, &runcoptions.Options{BinaryName: "crun"}),
		encode(t, &runcoptions.Options{ShimCgroup: "/shims"}),
	} {
		if _, err := parseOptions(encoded); !errdefs.IsInvalidArgument(err) {
			t.Errorf("%v: got %v, want an invalid argument", encoded, err)
		}
	}
}

func TestPodSharesAShimOnlyUnderOneName(t *testing.T) {
	pod := func(id string) map[string]string { return map[string]string{"io.kubernetes.cri.sandbox-id": id} }
	plain, pinned := manager{"csbx"}, manager{"csbx-c-run"}
	if plain.group("a", pod("p")) != plain.group("b", pod("p")) {
		t.Error("two containers of a pod get different shims")
	}
	if plain.group("a", nil) == plain.group("b", nil) {
		t.Error("two unrelated containers share a shim")
	}
	for _, id := range []string{"p", "../csbx/p"} {
		if pinned.group("a", pod(id)) == plain.group("b", pod("p")) {
			t.Errorf("sandbox id %q leads from a pinned shim to a plain one", id)
		}
	}
}

func TestSystemdIsKnownByTheCgroupPath(t *testing.T) {
	for path, want := range map[string]bool{
		"system.slice:docker:abc": true, ":docker:abc": true, "/docker/abc": false, "/a:b:c": false, "": false,
	} {
		var s spec
		s.Linux.CgroupsPath = path
		if got := s.usesSystemd(); got != want {
			t.Errorf("%q: got %t, want %t", path, got, want)
		}
	}
}

func TestExitWatchSeesExitsBeforeAndAfterThePid(t *testing.T) {
	for _, early := range []bool{true, false} {
		exits := make(chan runc.Exit)
		w := exitWatch{pid: make(chan int), status: make(chan int)}
		go w.match(exits)
		if !early {
			w.pid <- 20
		}
		exits <- runc.Exit{Pid: 10, Status: 1}
		exits <- runc.Exit{Pid: 20, Status: 7}
		if early {
			exits <- runc.Exit{Pid: 30, Status: 2}
			w.pid <- 20
		}
		if status := <-w.status; status != 7 {
			t.Errorf("early=%t: status %d, want 7", early, status)
		}
	}
}

func TestMetricsMatchTheHostsCgroupVersion(t *testing.T) {
	stats := &cgroups.Stats{
		CpuStats:  cgroups.CpuStats{CpuUsage: cgroups.CpuUsage{TotalUsage: 5000}},
		PidsStats: cgroups.PidsStats{Current: 3, Limit: 9},
		MemoryStats: cgroups.MemoryStats{
			Usage: cgroups.MemoryData{Usage: 700, Limit: 1000},
			Stats: map[string]uint64{"anon": 400, "inactive_file": 200, "not_a_field": 1},
		},
	}
	one := metrics(stats, 2, false).(*v1.Metrics)
	got := []uint64{
		one.CPU.Usage.Total, one.Pids.Current, one.Pids.Limit, one.Memory.Usage.Usage, one.Memory.Usage.Limit,
		one.Memory.TotalRSS, one.Memory.TotalInactiveFile, one.MemoryOomControl.OomKill,
	}
	if want := []uint64{5000, 3, 9, 700, 1000, 400, 200, 2}; !slices.Equal(got, want) {
		t.Errorf("v1: got %v, want %v", got, want)
	}
	two := metrics(stats, 2, true).(*v2.Metrics)
	got = []uint64{
		two.CPU.UsageUsec, two.Pids.Current, two.Pids.Limit, two.Memory.Usage, two.Memory.UsageLimit,
		two.Memory.Anon, two.Memory.InactiveFile, two.MemoryEvents.OomKill,
	}
	if want := []uint64{5, 3, 9, 700, 1000, 400, 200, 2}; !slices.Equal(got, want) {
		t.Errorf("v2: got %v, want %v", got, want)
	}
}
