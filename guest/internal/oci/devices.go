package oci

import (
	"fmt"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/opencontainers/cgroups"
	devices "github.com/opencontainers/cgroups/devices/config"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// usualDeviceRules are those of a container that asks for no device: from
// `runc spec`, and from Docker.
func usualDeviceRules() [][]specs.LinuxDeviceCgroup {
	none := specs.LinuxDeviceCgroup{Access: "rwm"}
	char := func(allow bool, major, minor int64) specs.LinuxDeviceCgroup {
		return specs.LinuxDeviceCgroup{Allow: allow, Type: "c", Major: &major, Minor: &minor, Access: "rwm"}
	}
	return [][]specs.LinuxDeviceCgroup{
		{none},
		{none, char(true, 1, 5), char(true, 1, 3), char(true, 1, 9), char(true, 1, 8), char(true, 5, 0), char(true, 5, 1), char(false, 10, 229)},
	}
}

// deviceFilter is the program that libcontainer has made of some rules, and
// that the kernel has verified and compiled.
type deviceFilter struct {
	rules   []*devices.Rule
	program *ebpf.Program
}

// attachedFilter returns the filter of a cgroup that was given these rules.
func attachedFilter(cgroup string, rules []*devices.Rule) (deviceFilter, error) {
	dir, err := os.Open(cgroup)
	if err != nil {
		return deviceFilter{}, err
	}
	defer dir.Close()
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(dir.Fd()), Attach: ebpf.AttachCGroupDevice})
	if err != nil {
		return deviceFilter{}, err
	}
	if len(attached.Programs) != 1 {
		return deviceFilter{}, fmt.Errorf("%s has %d device filters", cgroup, len(attached.Programs))
	}
	program, err := ebpf.NewProgramFromID(attached.Programs[0].ID)
	return deviceFilter{rules: rules, program: program}, err
}

// reuseFilters makes libcontainer attach one of the filters to a container that
// has the very same rules. For any others it makes a new one, as ever.
func reuseFilters(filters []deviceFilter) {
	compile := cgroups.DevicesSetV2
	cgroups.DevicesSetV2 = func(cgroup string, resources *cgroups.Resources) error {
		for _, filter := range filters {
			if !resources.SkipDevices && slices.EqualFunc(filter.rules, resources.Devices, func(a, b *devices.Rule) bool { return *a == *b }) {
				return filter.attach(cgroup)
			}
		}
		return compile(cgroup, resources)
	}
}

func (f deviceFilter) attach(cgroup string) error {
	dir, err := os.Open(cgroup)
	if err != nil {
		return err
	}
	defer dir.Close()
	return link.RawAttachProgram(link.RawAttachProgramOptions{
		Target: int(dir.Fd()), Program: f.program, Attach: ebpf.AttachCGroupDevice, Flags: unix.BPF_F_ALLOW_MULTI,
	})
}
