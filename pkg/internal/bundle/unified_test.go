package bundle

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// expectLimits takes for want either the limits as JSON, or a part of the refusal.
func expectLimits(t *testing.T, line string, limits specs.LinuxResources, err error, want string) {
	t.Helper()
	if got, _ := json.Marshal(limits); err == nil && string(got) != want || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("%q gave %s (%v), want %s", line, got, err, want)
	}
}

func unified(line string) specs.LinuxResources {
	file, text, _ := strings.Cut(line, "=")
	return specs.LinuxResources{Unified: map[string]string{file: text}}
}

func TestFold(t *testing.T) {
	for line, want := range map[string]string{
		"memory.max=4G":                  `{"memory":{"limit":4294967296}}`,
		"memory.max= 64m\r\n":            `{"memory":{"limit":67108864}}`,
		"memory.max=max":                 `{"memory":{"limit":-1}}`,
		"memory.max=0":                   `{"memory":{"limit":1}}`,
		"memory.max=9223372036854771712": `{"memory":{"limit":9223372036854771712}}`,
		"memory.low=1K":                  `{"memory":{"reservation":1024}}`,
		"memory.swap.max=0":              `{"unified":{"memory.swap.max":"0"}}`,
		"memory.high=1MiB":               `{"unified":{"memory.high":"1048576"}}`,
		"memory.oom.group=1":             `{"unified":{"memory.oom.group":"1"}}`,
		"pids.max=7":                     `{"pids":{"limit":7}}`,
		"cpu.max=50000  200000":          `{"cpu":{"quota":50000,"period":200000}}`,
		"cpu.max=max":                    `{"cpu":{"quota":-1}}`,
		"cpu.weight=100":                 `{"cpu":{"shares":1024}}`,
		"cpuset.cpus=0-1\n":              `{"cpu":{"cpus":"0-1"}}`,
		"io.max=8:0 rbps=5\n\n8:16 rbps=6 wiops=max": `{"blockIO":{"throttleReadBpsDevice":[{"major":8,"minor":0,"rate":5},{"major":8,"minor":16,"rate":6}],` +
			`"throttleWriteIOPSDevice":[{"major":8,"minor":16,"rate":18446744073709551615}]}}`,

		"memory.max=lots":   `malformed memory.max "lots"; use a size`,
		"memory.max=-1":     "malformed memory.max",
		"memory.max=":       "malformed memory.max",
		"memory.swap.max=x": "malformed memory.swap.max",
		"pids.max=1K":       "malformed pids.max",
		"cpu.max=1 2 3":     "a quota and a period",
		"cpu.max=5 100000":  "for the quota",
		"cpu.max=5000 0":    "for the period",
		"cpu.weight=0":      "from 1 to 10000",
		"cpuset.cpus=a":     "cpuset",
		"io.max=sda rbps=1": "malformed io.max",
		"io.max=8:0 bps=1":  "malformed io.max",
	} {
		given := unified(line)
		folded, err := Fold(given)
		expectLimits(t, line, folded, err, want)
		if len(given.Unified) != 1 {
			t.Errorf("%q: its input was changed", line)
		}
	}
}

func TestEveryCPUWeightSurvivesFolding(t *testing.T) {
	for weight := uint64(1); weight <= maxWeight; weight++ {
		if got := cgroups.ConvertCPUSharesToCgroupV2Value(sharesFor(weight)); got != weight {
			t.Fatalf("the weight %d became %d", weight, got)
		}
	}
}

func TestForCgroupV1(t *testing.T) {
	for line, want := range map[string]string{
		"io.weight=10000":                  `{"blockIO":{"weight":1000}}`,
		"io.bfq.weight=default 50\n8:0 70": `{"blockIO":{"weight":50,"weightDevice":[{"major":8,"minor":0,"weight":70}]}}`,
		"io.weight=heavy":                  "malformed io.weight",
		"io.latency=8:0 target=5":          "io.latency in linux.resources.unified is for the host",
	} {
		limits := unified(line)
		err := ForCgroupV1(&limits)
		expectLimits(t, line, limits, err, want)
	}
}

func TestGuestCPUs(t *testing.T) {
	for host, want := range map[string]string{"1": "1", "0,2-3": "0,2,3", "0-63": "0,1,2,3", "6-7": "2,3", "1,5": "1,2", "3,7": "0,3"} {
		set, err := configs.ToCPUSet(host)
		if got := (Size{CPUs: 4}).GuestCPUs(set); err != nil || got != want {
			t.Errorf("the host's %s are the guest's %s (%v), want %s", host, got, err, want)
		}
	}
}
