package oci

import (
	"encoding/json"
	"errors"

	"github.com/opencontainers/cgroups/fs2"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// Rehearse makes libcontainer's tables, the usual device filters and a [standby],
// so that the first container need not. It must precede any call of [New].
func Rehearse() error {
	var filters []deviceFilter
	for _, rules := range usualDeviceRules() {
		filter, err := rehearseCgroup(rules)
		if err != nil {
			return err
		}
		filters = append(filters, filter)
	}
	reuseFilters(filters)
	_, err := json.Marshal(libcontainer.State{})
	return errors.Join(err, startStandby())
}

func rehearseCgroup(rules []specs.LinuxDeviceCgroup) (deviceFilter, error) {
	spec := specconv.Example()
	spec.Linux.Resources.Devices = rules
	config, err := specconv.CreateLibcontainerConfig(&specconv.CreateOpts{CgroupName: "rehearsal", Spec: spec})
	if err != nil {
		return deviceFilter{}, err
	}
	// The cgroup stays, and stays empty. With its filter attached, the kernel
	// need not patch its own code when the next one is.
	cgroup, err := fs2.NewManager(config.Cgroups, fs2.UnifiedMountpoint+"/rehearsal")
	if err != nil {
		return deviceFilter{}, err
	}
	const noProcess = -1
	if err := errors.Join(cgroup.Apply(noProcess), cgroup.Set(config.Cgroups.Resources)); err != nil {
		return deviceFilter{}, err
	}
	return attachedFilter(cgroup.Path(""), config.Cgroups.Devices)
}
