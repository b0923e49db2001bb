package container

import (
	"fmt"
	"slices"

	"github.com/opencontainers/runc/libcontainer/capabilities"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runc/libcontainer/seccomp"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/runtime-spec/specs-go/features"

	"github.com/csbx/csbx/pkg/protocol"
)

const release = "0.3.0"

// commit is the source revision. The linker sets it.
var commit = "unknown"

// Version describes this build, one fact a line, as `runc --version` does.
func Version() string {
	major, minor, micro := seccomp.Version()
	return fmt.Sprintf("%s\ncommit: %s\nspec: %s\nguest protocol: %d\nlibseccomp: %d.%d.%d",
		release, commit, specs.Version, protocol.Version, major, minor, micro)
}

// ExampleSpec returns a spec that runs a shell in the directory rootfs.
func ExampleSpec() *specs.Spec {
	spec := specconv.Example()
	spec.Hostname = "csbx"
	return spec
}

// Features says which parts of the specification the runtime supports.
func Features() features.Features {
	yes, no := new(true), new(false)
	without := func(all []string, unsupported ...string) []string {
		return slices.DeleteFunc(all, func(name string) bool { return slices.Contains(unsupported, name) })
	}
	return features.Features{
		OCIVersionMin: "1.0.0", OCIVersionMax: specs.Version,
		Hooks:        configs.KnownHookNames(),
		MountOptions: without(specconv.KnownMountOptions(), "idmap", "ridmap"),
		Annotations:  map[string]string{"io.csbx.version": release, "io.csbx.commit": commit},
		Linux: &features.Linux{
			Namespaces:   specconv.KnownNamespaces(),
			Capabilities: capabilities.KnownCapabilities(),
			Cgroup:       &features.Cgroup{V1: yes, V2: yes, Systemd: yes, SystemdUser: no, Rdma: yes},
			Seccomp: &features.Seccomp{
				Enabled: yes, Actions: without(seccomp.KnownActions(), string(specs.ActNotify)),
				Operators: seccomp.KnownOperators(), Archs: seccomp.KnownArchs(),
				KnownFlags: seccomp.KnownFlags(), SupportedFlags: seccomp.SupportedFlags(),
			},
			Apparmor:        &features.Apparmor{Enabled: no},
			Selinux:         &features.Selinux{Enabled: no},
			IntelRdt:        &features.IntelRdt{Enabled: no},
			NetDevices:      &features.NetDevices{Enabled: no},
			MountExtensions: &features.MountExtensions{IDMap: &features.IDMap{Enabled: no}},
		},
	}
}
