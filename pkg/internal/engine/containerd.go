package engine

import (
	"fmt"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/configedit"
)

const (
	// ContainerdConfig is the file that containerd reads unless it is given another.
	ContainerdConfig  = "/etc/containerd/config.toml"
	containerdDefault = "default_runtime_name"
)

// containerd needs names only for CRI. Its other clients name the shim's type.
type containerd struct {
	host Host
	path string
}

// Containerd returns the containerd that reads the file at path.
func (h Host) Containerd(path string) Engine { return containerd{h, h.file(path)} }

func (containerd) Name() string { return "containerd" }

// finish adds the change to a plan, with the restart that it needs.
func (c containerd) finish(plan Plan, change configedit.Change) Plan {
	plan.Loaded = change.New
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
	change, err := configedit.Read(c.path)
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
	if version <= 2 && !config.Has(runtimes...) {
		// containerd 1 forgets its default runtime once the file names any.
		block.WriteString(runtimeTable(version, "runc", "io.containerd.runc.v2"))
	}
	tables, notes := c.host.handlerTables(version, func(name string) bool { return config.Has(append(runtimes, name)...) })
	block.WriteString(tables)
	plan.Notes = append(plan.Notes, notes...)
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

func runtimeTable(version int64, name, runtimeType string) string {
	return fmt.Sprintf("[plugins.%q.containerd.runtimes.%s]\n  runtime_type = %q\n", criPlugin(version), name, runtimeType)
}

// handlerTables returns CRI's table for each runtime name, and a note for each
// that it leaves out because the operator has taken it.
func (h Host) handlerTables(version int64, taken func(name string) bool) (tables string, notes []string) {
	for _, r := range runtimeNames {
		if taken(r.name) {
			notes = append(notes, ownEntryNote(r.name))
			continue
		}
		tables += runtimeTable(version, r.name, r.shimType())
		if !h.shimOnPath() {
			tables += fmt.Sprintf("  runtime_path = %q\n", r.shimPath(h.BinDir))
		}
		tables += "  pod_annotations = [\"io.csbx.*\"]\n  container_annotations = [\"io.csbx.*\"]\n  privileged_without_host_devices = true\n"
	}
	return tables, notes
}

// Handlers maps each runtime name to its shim.
func (h Host) Handlers() map[string]string {
	handlers := map[string]string{}
	for _, r := range runtimeNames {
		handlers[r.name] = r.shimPath(h.BinDir)
	}
	return handlers
}

// DumpedHandlers maps the handlers in the output of `containerd config dump` to their runtime_path.
func DumpedHandlers(dump []byte) (map[string]string, error) {
	config, err := configedit.ParseTOML("containerd's dump", dump)
	if err != nil {
		return nil, err
	}
	config = config.Whole()
	handlers, version := map[string]string{}, config.Integer("version")
	for _, name := range config.Keys(criKey(version, "runtimes")...) {
		handlers[name] = config.String(criKey(version, "runtimes", name, "runtime_path")...)
	}
	return handlers, nil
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
	if config, err = configedit.ParseTOML(ContainerdConfig, text); err != nil {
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
