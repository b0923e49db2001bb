package plan

import (
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/egress"
)

func TestACloneHasNoWiderEgress(t *testing.T) {
	none := []string{"none"}
	for _, c := range []struct{ saved, asked, want []string }{
		{none, none, none},
		{none, []string{"a.test"}, []string{"a.test"}},
		{[]string{}, none, []string{}},
		{[]string{"a.test:443"}, none, []string{"a.test:443"}},
		{[]string{"a.test:443"}, []string{"*.test", "b.example"}, []string{"a.test:443"}},
		{[]string{"*.test", "10.0.0.1"}, []string{"a.test:80", "10.0.0.0/8"}, []string{"a.test:80", "10.0.0.1"}},
		{[]string{"a.test:443"}, []string{"a.test:80"}, []string{}},
	} {
		p, saved := &Plan{}, &checkpoint.Manifest{}
		if !slices.Equal(c.saved, none) {
			saved.Egress = &c.saved
		}
		if !slices.Equal(c.asked, none) {
			p.Egress = egress.Config{Filtered: true, Allow: c.asked}
		}
		err, got := p.clone(saved, p.Resources), none
		if p.Egress.Filtered {
			got = p.Egress.Allow
		}
		if err != nil || !slices.Equal(got, c.want) || slices.Equal(got, c.asked) != (len(p.Notes) == 0) {
			t.Errorf("saved with %q and asked for %q, it has %q: %q, %v", c.saved, c.asked, got, p.Notes, err)
		}
	}
}

func TestACloneHasTheTighterOfEachLimit(t *testing.T) {
	limits := func(memory, pids, quota int64, cpus string) (r specs.LinuxResources) {
		if r.CPU = (&specs.LinuxCPU{Cpus: cpus}); quota > 0 {
			r.CPU.Quota = &quota
		}
		if memory > 0 {
			r.Memory, r.Pids = &specs.LinuxMemory{Limit: &memory}, &specs.LinuxPids{Limit: &pids}
		}
		return r
	}
	for _, c := range []struct{ saved, asked, want specs.LinuxResources }{
		{limits(0, 0, 0, ""), limits(5, 5, 5, "1"), limits(5, 5, 5, "1")},
		{limits(5, 5, 5, "0"), limits(0, 0, 0, "1"), limits(5, 5, 5, "1")},
		{limits(5, 9, 5, ""), limits(9, 5, 9, ""), limits(5, 5, 5, "")},
		{limits(9, 5, 9, ""), limits(5, -1, 5, ""), limits(5, 5, 5, "")},
	} {
		p := &Plan{Ceiling: new(c.asked), WallClock: time.Hour}
		p.Resources = c.asked
		err := p.clone(&checkpoint.Manifest{Resources: c.saved, WallClock: time.Minute}, c.asked)
		if err != nil || !reflect.DeepEqual(p.Resources, c.want) || !reflect.DeepEqual(*p.Ceiling, c.want) || p.WallClock != time.Minute {
			t.Errorf("got %+v within %+v for %v: %v", p.Resources, p.Ceiling, p.WallClock, err)
		}
	}
}
