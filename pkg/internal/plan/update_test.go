package plan

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
)

func TestUpdateInEitherSpelling(t *testing.T) {
	parse := func(text string) (r specs.LinuxResources) {
		check(t, json.Unmarshal([]byte(text), &r))
		return r
	}
	const confined = `{"memory":{"limit":2048,"swap":2048},"cpu":{"quota":50000},"pids":{"limit":9}}`
	for _, c := range []struct {
		saved, update string
		ceiling       bool
		want          string // The limits, or a part of the refusal.
	}{
		{`{"unified":{"memory.max":"1K"}}`, `{"memory":{"limit":2048}}`, false, `{"memory":{"limit":2048}}`},
		{`{"memory":{"limit":1,"swap":3}}`, `{"unified":{"memory.max":"1K"}}`, false, `{"memory":{"limit":1024},"unified":{"memory.swap.max":"2"}}`},
		{`{"unified":{"memory.swap.max":"0"}}`, `{"memory":{"limit":1,"swap":3}}`, false, `{"memory":{"limit":1,"swap":3}}`},
		{`{"unified":{"io.weight":"7"}}`, `{"blockIO":{"weight":20}}`, false, `{"blockIO":{"weight":20}}`},
		{`{"cpu":{"quota":1000,"period":2000}}`, `{"unified":{"cpu.max":"max"}}`, false, `{"cpu":{"quota":-1,"period":2000}}`},
		{`{"cpu":{"shares":5}}`, `{"unified":{"cpu.idle":"1"}}`, false, `{"cpu":{"idle":1}}`},
		{`{}`, `{"unified":{"pids.max":"many"}}`, false, "malformed pids.max"},
		{`{}`, `{"cpu":{"cpus":"1-"}}`, false, "cpuset"},
		{confined, `{"unified":{"memory.max":"1K","pids.max":"8","cpu.max":"20000 50000"}}`, true,
			`{"memory":{"limit":1024},"cpu":{"quota":20000,"period":50000},"pids":{"limit":8},"unified":{"memory.swap.max":"0"}}`},
		{confined, `{"unified":{"memory.max":"3K"}}`, true, "loosen the memory limit"},
		{confined, `{"unified":{"pids.max":"max"}}`, true, "loosen the pids limit"},
		{confined, `{"unified":{"cpu.max":"50000 50000"}}`, true, "loosen the CPU quota"},
		{confined, `{"unified":{"cpu.max.burst":"50000"}}`, true, "loosen the CPU quota"},
		{confined, `{"unified":{"hugetlb.2MB.max":"max"}}`, true, "loosen the unified"},
	} {
		var ceiling *specs.LinuxResources
		if c.ceiling {
			ceiling = new(parse(c.saved))
		}
		_, after, err := Update(parse(c.saved), parse(c.update), ceiling, "c-run")
		if got, _ := json.Marshal(after); err == nil && string(got) != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s on %s gave %s (%v), want %s", c.update, c.saved, got, err, c.want)
		}
	}
}
