package run

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/cgroups"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestWhoseMemoryLimitItWas(t *testing.T) {
	cgroups.TestMode = true
	defer func() { cgroups.TestMode = false }()
	const container, own, around = 128 << 20, 100 << 20, 120 << 20
	for name, tc := range map[string]struct {
		own, around int64
		ranOut      string
		peak        string
		want        protocol.Event
	}{
		"its own":                    {own, around, "outer/inner", "104857600", protocol.Event{Detail: "--memory 100MiB"}},
		"that of the run around it":  {own, around, "outer", "80000000", protocol.Event{Detail: "--memory 120MiB"}},
		"the container's":            {own, 0, ".", "80000000", protocol.Event{ContainerLimit: container}},
		"the same as the container":  {container, 0, ".", "134000000", protocol.Event{ContainerLimit: container}},
		"none, beside a neighbour":   {0, 0, ".", "80000000", protocol.Event{ContainerLimit: container}},
		"none, and it filled it all": {0, 0, ".", "134000000", protocol.Event{}},
	} {
		dir := t.TempDir()
		check(t, os.MkdirAll(dir+"/outer/inner", 0o755))
		for file, text := range map[string]string{"memory.max": "134217728", "outer/inner/memory.peak": tc.peak, tc.ranOut + "/memory.events.local": "max 9\noom 1\n"} {
			check(t, os.WriteFile(filepath.Join(dir, file), []byte(text), 0o644))
		}
		g := &Group{whole: &Run{}}
		g.container.Cgroup = cgroup.Dir(dir)
		r := g.whole
		for _, level := range []struct {
			name  string
			limit int64
		}{{"outer", tc.around}, {"outer/inner", tc.own}} {
			r = &Run{group: g, outer: r, cgroup: branch{Dir: g.container.Cgroup.Join(level.name)}, Request: Request{Limits: protocol.Limits{Memory: level.limit}}}
		}
		if got := r.blameOOM(protocol.Event{Detail: "a guess"}); got != tc.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
