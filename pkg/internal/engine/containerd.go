package engine

import (
	"fmt"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/configfile"
)

const containerdConfig = "/etc/containerd/config.toml"

// containerd needs names only for CRI. Its other clients name the shim's type.
type containerd struct{ host Host }

func (containerd) Name() string { return "containerd" }

func (c containerd) Reload() string {
	if c.host.hasSystemd() {
		return "systemctl restart containerd"
	}
	return "service containerd restart"
}

// criPlugin names CRI's table in a version of the configuration.
func criPlugin(version int64) string {
	switch {
	case version < 2:
		return "cri"
	case version == 2:
		return "io.containerd.grpc.v1.cri"
	default:
		return "io.containerd.cri.v1.runtime"
	}
}

func criIsOff(config *configfile.TOML) bool {
	return slices.ContainsFunc(config.Strings("disabled_plugins"), func(plugin string) bool {
		return plugin == criPlugin(1) || plugin == criPlugin(2) || plugin == criPlugin(3)
	})
}

func (c containerd) read() (configfile.Change, *configfile.TOML, error) {
	change, err := configfile.Read(c.host.file(containerdConfig))
	if err != nil {
		return change, nil, err
	}
	config, err := configfile.ParseTOML(change.Path, change.Old)
	if err == nil && config.Has("version") && config.Integer("version") < 1 {
		err = fmt.Errorf("%s: the version is not a number from 1 up; write it like version = 2", config.Place("version"))
	}
	return change, config, err
}

func (c containerd) Register() (plan Plan, err error) {
	if err := c.host.needShims(); err != nil {
		return plan, err
	}
	change, config, err := c.read()
	if err != nil {
		return plan, err
	}
	plan.Summary = "ctr and nerdctl take --runtime " + runtimeNames[0].shimType()
	if !c.host.shimOnPath() {
		plan.Summary = "ctr and nerdctl take --runtime " + runtimeNames[0].shimPath(c.host.BinDir)
	}
	if criIsOff(config) {
		plan.Summary += "; CRI is off"
		return plan, nil
	}
	plan.Summary += "; CRI has the handlers"

	var block strings.Builder
	version := config.Integer("version")
	if config.IsEmpty() {
		// Every containerd since 1.3 reads this version.
		version = 2
		block.WriteString("version = 2\n")
	}
	runtimes := []string{"plugins", criPlugin(version), "containerd", "runtimes"}
	table := func(name, runtimeType string) {
		fmt.Fprintf(&block, "[plugins.%q.containerd.runtimes.%s]\n  runtime_type = %q\n", criPlugin(version), name, runtimeType)
	}
	if version <= 2 && !config.Has(runtimes...) {
		// containerd 1 forgets its default runtime once the file names any.
		table("runc", "io.containerd.runc.v2")
	}
	for _, r := range runtimeNames {
		if config.Has(append(runtimes, r.name)...) {
			plan.Notes = append(plan.Notes, ownEntryNote(r.name))
			continue
		}
		table(r.name, r.shimType())
		if !c.host.shimOnPath() {
			fmt.Fprintf(&block, "  runtime_path = %q\n", r.shimPath(c.host.BinDir))
		}
		block.WriteString("  pod_annotations = [\"io.csbx.*\"]\n  container_annotations = [\"io.csbx.*\"]\n")
		block.WriteString("  privileged_without_host_devices = true\n")
	}
	if change.New, err = config.WithBlock(block.String()); err != nil {
		return plan, err
	}
	plan.add(change)
	return plan, nil
}

func (c containerd) Unregister() (plan Plan, err error) {
	change, config, err := c.read()
	if err != nil || !config.HasBlock() {
		return plan, err
	}
	cri := []string{"plugins", criPlugin(config.Integer("version")), "containerd"}
	chosen := config.String(append(cri, "default_runtime_name")...)
	isOurs := slices.ContainsFunc(runtimeNames, func(r runtimeName) bool { return r.name == chosen })
	if isOurs && !config.Has(append(cri, "runtimes", chosen)...) {
		return plan, fmt.Errorf("%s: the default runtime is %s, and CRI would not start without it; remove that line first",
			config.Place("default_runtime_name"), chosen)
	}
	change, err = configfile.SetBlock(change.Path, "")
	plan.add(change)
	return plan, err
}
