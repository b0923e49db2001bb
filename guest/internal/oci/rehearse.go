package oci

import (
	"encoding/json"
	"errors"

	"github.com/opencontainers/cgroups/fs2"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/specconv"
)

// Rehearse makes libcontainer build its tables and probe the kernel's support
// for device filters, as it otherwise would for the first container.
func Rehearse() error {
	config, err := specconv.CreateLibcontainerConfig(&specconv.CreateOpts{CgroupName: "rehearsal", Spec: specconv.Example()})
	if err != nil {
		return err
	}
	// The cgroup stays, and stays empty. With its filter attached, the kernel
	// need not patch its own code when the next one is.
	cgroup, err := fs2.NewManager(config.Cgroups, fs2.UnifiedMountpoint+"/rehearsal")
	if err != nil {
		return err
	}
	_, codecErr := json.Marshal(libcontainer.State{})
	const noProcess = -1
	return errors.Join(codecErr, cgroup.Apply(noProcess), cgroup.Set(config.Cgroups.Resources))
}
