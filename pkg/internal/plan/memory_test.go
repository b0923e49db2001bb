package plan

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/stricttoml"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
	"github.com/csbx/csbx/pkg/protocol"
)

type change func(*Input)

func onHost(gib int64, addressBits int) change {
	return func(in *Input) { in.Host.Memory, in.Host.AddressBits = gib<<30, addressBits }
}

func limitedTo(mib int64) change {
	return func(in *Input) { in.Spec.Linux.Resources = limits(mib<<20, 0) }
}

func changed(changes ...change) Input {
	in := input(settings.Settings{})
	in.Settings.DefaultMemory = 0
	for _, change := range changes {
		change(&in)
	}
	return in
}

func TestTheVMOnEachKindOfHost(t *testing.T) {
	const gib = 1 << 10
	var (
		strict     change = func(in *Input) { in.Host.StrictOvercommit = true }
		qemu       change = func(in *Input) { in.Settings.VMM = settings.QEMU }
		smallPages change = func(in *Input) { in.Host.LacksHugePages = true }
		manyCPUs   change = func(in *Input) { in.Host.CPUs = 192 }
		confined   change = func(in *Input) { in.Settings.Profile = profile.Build }
		pod        change = func(in *Input) { in.Pod.Resources = limits(0, 0) }
		limitedPod change = func(in *Input) { in.Pod.Resources = limits(256<<20, 0) }
		max4GiB    change = func(in *Input) { in.Settings.MaxMemory = 4 << 30 }
		max512MiB  change = func(in *Input) { in.Settings.MaxMemory = 512 << 20 }
		max100GiB  change = func(in *Input) { in.Settings.MaxMemory = 100 << 30 }
		start1GiB  change = func(in *Input) { in.Settings.DefaultMemory = 1 << 30 }
	)
	for name, c := range map[string]struct {
		changes                 []change
		start, total, unlimited int64
		fillsHost               bool
	}{
		"16 GiB":                     {nil, 2 * gib, 16 * gib, 16 * gib, true},
		"a pod":                      {[]change{pod}, 2 * gib, 16 * gib, 16 * gib, true},
		"a pod with limits":          {[]change{limitedPod}, 416, 416 + 16*gib, 16 * gib, true},
		"no 1 GiB pages":             {[]change{smallPages}, 2 * gib, 16 * gib, 16 * gib, true},
		"none for a pod with limits": {[]change{smallPages, limitedPod}, 416, 416, 16 * gib, false},
		"QEMU emulates them":         {[]change{smallPages, limitedPod, qemu}, 416, 416 + 16*gib, 16 * gib, true},
		"a profile":                  {[]change{confined}, 1536, 1536 + 7*gib, 16 * gib, false},
		"1 GiB":                      {[]change{onHost(1, 39)}, 1186, 1186, gib, true},
		"128 GiB, 39 bits":           {[]change{onHost(128, 39)}, 2 * gib, 128 * gib, 128 * gib, true},
		"more than 39 bits can hold": {[]change{onHost(500, 39)}, 2 * gib, 247 * gib, 252898, true},
		"1 TiB, 46 bits":             {[]change{onHost(1024, 46)}, 2 * gib, 1024 * gib, 1024 * gib, true},
		"1 TiB on QEMU":              {[]change{onHost(1024, 46), qemu}, 2 * gib, 751 * gib, 768862, true},
		"24 TiB, 52 bits":            {[]change{onHost(24<<10, 52)}, 2 * gib, 7806 * gib, 7992358, true},
		"1 TiB and a limit":          {[]change{onHost(1024, 46), limitedTo(512)}, 768, 768 + 32*gib, 1024 * gib, false},
		"1 TiB and a large limit":    {[]change{onHost(1024, 46), limitedTo(60 * gib)}, 64 * gib, 256 * gib, 1024 * gib, false},
		"1 TiB and max_memory":       {[]change{onHost(1024, 46), max100GiB}, 2 * gib, 105 * gib, 100 * gib, false},
		"max_memory":                 {[]change{max4GiB}, 2 * gib, 16 * gib, 4 * gib, true},
		"a small max_memory":         {[]change{max512MiB}, 653, 653 + 16*gib, 512, true},
		"max_memory beyond the host": {[]change{max100GiB}, 2 * gib, 16 * gib, 16 * gib, true},
		"a limit beyond max_memory":  {[]change{max512MiB, limitedTo(3 * gib)}, 4 * gib, 16 * gib, 512, true},
		"default_memory":             {[]change{start1GiB}, gib, 16 * gib, bundle.UsableMiB(gib), true},
		"both":                       {[]change{start1GiB, max512MiB}, 653, 653 + 16*gib, 512, true},
		"strict":                     {[]change{onHost(1024, 46), strict}, 2 * gib, 2 * gib, bundle.UsableMiB(2 * gib), false},
		"strict and a limit":         {[]change{strict, limitedTo(512)}, 768, 768, bundle.UsableMiB(2 * gib), false},
		"strict and max_memory":      {[]change{strict, max4GiB}, 4386, 4386, 4 * gib, false},
		"strict on QEMU":             {[]change{strict, qemu}, 2 * gib, 16 * gib, 16 * gib, true},
		"192 CPUs and 128 MiB":       {[]change{manyCPUs, strict, limitedTo(128)}, 384, 384, bundle.UsableMiB(2 * gib), false},
	} {
		in := changed(c.changes...)
		got := mustPlan(t, in).Size
		if got.MemoryMiB != c.start || got.TotalMiB != c.total || got.UnlimitedMiB != c.unlimited || got.FillsHost != c.fillsHost || got.CPUs > vmm.MaxCPUs {
			t.Errorf("%s: got %+v", name, got)
		}
		var machine vmm.Machine
		machine.SetMemory(got.MemoryMiB, got.ReserveGiB())
		if most := drivers.For(in.Settings.VMM, "").Traits().AddressableMiB(max(in.Host.AddressBits, 39)); machine.MemoryMiB > most {
			t.Errorf("%s: a VM of %d MiB, where %d have addresses", name, machine.MemoryMiB, most)
		}
	}
}

func TestStrictOvercommitIsExplained(t *testing.T) {
	notes := mustPlan(t, changed(func(in *Input) { in.Host.StrictOvercommit = true })).Notes
	if !slices.ContainsFunc(notes, func(note string) bool { return strings.Contains(note, "max_memory") }) {
		t.Errorf("got %q", notes)
	}
}

func TestATmpfsIsAsLargeAsOnTheHost(t *testing.T) {
	p := mustPlan(t, changed(onHost(1024, 46), limitedTo(512), func(in *Input) {
		in.Spec.Mounts = []specs.Mount{
			{Type: "tmpfs", Destination: "/t", Options: []string{"noexec"}}, {Type: "tmpfs", Destination: "/u", Options: []string{"size=1m"}},
		}
	}))
	if own, other := p.Guest.Mounts[0].Options, p.Guest.Mounts[1].Options; !slices.Equal(own, []string{"noexec", "size=536870912k"}) || len(other) != 1 {
		t.Errorf("got %q and %q", own, other)
	}
}

func TestACheckpointMustHaveAddressesOnThisCPU(t *testing.T) {
	_, err := New(changed(onHost(64, 39), func(in *Input) {
		in.Checkpoint = &checkpoint.Image{}
		in.Checkpoint.Machine.MemoryMiB = 300 << 10
	}))
	if err == nil || !strings.Contains(err.Error(), "39 address bits") {
		t.Errorf("got %v", err)
	}
}

func TestPaging(t *testing.T) {
	for cpuinfo, want := range map[string]string{
		"flags\t\t: pse pdpe1gb lm\nvmx flags\t: ept\naddress sizes\t: 46 bits physical, 57 bits virtual\n": "46 false",
		"flags\t\t: pse lm\naddress sizes\t: 39 bits physical\n":                                            "39 true",
		"processor\t: 0\n\naddress sizes\t: 46 bits physical\n":                                             "0 false",
	} {
		if got := fmt.Sprint(paging(strings.NewReader(cpuinfo))); got != want {
			t.Errorf("%q: got %s", cpuinfo, got)
		}
	}
}

func TestMaxMemoryBoundsAClone(t *testing.T) {
	for most, want := range map[stricttoml.Size]int64{0: 9000, 4 << 30: 4096, 12 << 30: 9000} {
		in := changed(func(in *Input) {
			in.Settings.MaxMemory = most
			in.Host.CPU = func() (cpu checkpoint.CPU, _ error) { return cpu, nil }
		})
		saved := &checkpoint.Image{}
		saved.Protocol, saved.VMM, saved.Terms, saved.Size.UnlimitedMiB = protocol.Version, in.Settings.VMM, mustPlan(t, in).Terms, 9000
		in.Checkpoint = saved
		if got := mustPlan(t, in).Size.UnlimitedMiB; got != want {
			t.Errorf("with max_memory of %d, it may use %d MiB", most, got)
		}
	}
}
