package engine

import (
	"fmt"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/configedit"
)

const (
	containerdConfig  = "/etc/containerd/config.toml"
	containerdDefault = "default_runtime_name"
)

// containerd needs names only for CRI. Its other clients name the shim's type.
type containerd struct{ host Host }

func (containerd) Name() string { return "containerd" }

// finish adds the change to a plan, with the restart that it needs.
func (c containerd) finish(plan Plan, change configedit.Change) Plan {
	switch plan.add(change); {
	case !change.Needed():
	case c.host.hasSystemd():
		plan.Reload = "systemctl restart containerd"
	default:
		plan.Reload = "service containerd restart"
	}
	return plan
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

func criIsOff(config *configedit.TOML) bool {
	return slices.ContainsFunc(config.Strings("disabled_plugins"), func(plugin string) bool {
		return plugin == criPlugin(1) || plugin == criPlugin(2) || plugin == criPlugin(3)
	})
}

// criKey returns the keys of a value in CRI's table for runtimes.
func criKey(version int64, keys ...string) []string {
	return append([]string{"plugins", criPlugin(version), "containerd"}, keys...)
}

// read returns the file, and the operator's settings in it.
func (c containerd) read() (configedit.Change, *configedit.TOML, error) {
	change, err := configedit.Read(c.host.file(containerdConfig))
	if err != nil {
		return change, nil, err
	}
	config, err := configedit.ParseTOML(change.Path, configedit.Revert(change.Old, plainName))
	if err == nil && config.Has("version") && config.Integer("version") < 1 {
		err = fmt.Errorf("%s: the version is not a number from 1 up; write it like version = 2", config.Place("version"))
	}
	return change, config, err
}

func (c containerd) Register(asDefault bool) (plan Plan, err error) {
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
		if asDefault {
			plan.Notes = append(plan.Notes, "only CRI has a default runtime, so none is set")
		}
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
	runtimes := criKey(version, "runtimes")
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

	defaultKey := criKey(version, containerdDefault)
	if isRuntimeName(config.String(defaultKey...)) {
		return c.finish(plan, change), nil
	}
	current, err := configedit.ParseTOML(change.Path, change.Old)
	if err != nil {
		return plan, err
	}
	if asDefault {
		plan.Notes = append(plan.Notes, "pods that need the node's network or pids must now name runc in a RuntimeClass; ctr and nerdctl have no default runtime")
	}
	if asDefault || current.Whole().String(defaultKey...) == plainName {
		change.New, err = withDefault(config, block.String(), version)
	}
	return c.finish(plan, change), err
}

// withDefault returns the file with csbx's block, and csbx as CRI's default runtime.
func withDefault(config *configedit.TOML, block string, version int64) ([]byte, error) {
	text, err := config.WithBlock(block + fmt.Sprintf("[plugins.%q.containerd]\n  %s = %q\n", criPlugin(version), containerdDefault, plainName))
	if err == nil {
		return text, nil
	}
	// The operator has that table already.
	if text, err = config.Override(plainName, criKey(version, containerdDefault)...); err != nil {
		return nil, err
	}
	if config, err = configedit.ParseTOML(containerdConfig, text); err != nil {
		return nil, err
	}
	return config.WithBlock(block)
}

func (c containerd) Unregister() (plan Plan, err error) {
	change, config, err := c.read()
	if err != nil || !config.HasBlock() {
		return plan, err
	}
	version := config.Integer("version")
	if chosen := config.String(criKey(version, containerdDefault)...); isRuntimeName(chosen) && !config.Has(criKey(version, "runtimes", chosen)...) {
		return plan, errStillDefault(config.Place(containerdDefault), chosen)
	}
	text, err := config.WithBlock("")
	change.SetText(text)
	return c.finish(plan, change), err
}
