package engine

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/configedit"
)

const (
	podmanConfig = "/etc/containers/containers.conf"
	podmanDropIn = "/etc/containers/containers.conf.d/50-csbx.conf"
	// Podman gives a runtime no arguments of the operator's, so a script in this
	// folder pins each profile.
	podmanScripts = "/etc/csbx/podman"
)

// podman reads its configuration at every call.
type podman struct{ host Host }

func (podman) Name() string { return "podman" }

// podmanDefaults is what Podman's files say of its default runtime.
type podmanDefaults struct {
	// chosen is the operator's, and place where it is set.
	chosen, place string
	// defined says that the operator has an entry of that name, and final that it overrides csbx's file.
	defined, final bool
	// isSet says that csbx has set the default.
	isSet bool
}

func (p podman) defaults() (d podmanDefaults, err error) {
	own := p.host.file(podmanDropIn)
	dropIns, _ := filepath.Glob(filepath.Dir(own) + "/*.conf") // The pattern is well formed.
	var files []*configedit.TOML
	for _, path := range append([]string{p.host.file(podmanConfig)}, dropIns...) {
		change, err := configedit.Read(path)
		if err != nil {
			return d, err
		}
		file, err := configedit.ParseTOML(path, change.Old)
		if err != nil {
			return d, err
		}
		if name := file.String("engine", "runtime"); name != "" {
			d.chosen, d.place, d.final = name, file.Place("runtime"), path >= own
		} else if file.Whole().Has("engine", "runtime") {
			d.isSet = true
		}
		files = append(files, file)
	}
	d.defined = slices.ContainsFunc(files, func(file *configedit.TOML) bool { return file.Has("engine", "runtimes", d.chosen) })
	return d, nil
}

func (p podman) Register(asDefault bool) (Plan, error) {
	// A file that cannot be read stands in the way only of a new default.
	d, err := p.defaults()
	switch {
	case asDefault && err != nil:
		return Plan{}, err
	case isRuntimeName(d.chosen) && !d.isSet, !asDefault && !d.isSet:
		return p.plan(true, "")
	case asDefault && d.final && !isRuntimeName(d.chosen):
		return Plan{}, fmt.Errorf("%s makes %s the default runtime, and overrides csbx's file; remove that line", d.place, d.chosen)
	}
	plan, err := p.plan(true, fmt.Sprintf("[engine]\nruntime = %q\n", plainName))
	if asDefault {
		plan.Notes = append(plan.Notes, "csbx needs root, so users of rootless Podman must set another runtime in ~/.config/containers/containers.conf")
	}
	return plan, err
}

func (p podman) Unregister() (Plan, error) {
	plan, err := p.plan(false, "")
	if d, _ := p.defaults(); len(plan.Changes) > 0 && isRuntimeName(d.chosen) && !d.defined {
		return Plan{}, errStillDefault(d.place, d.chosen)
	}
	return plan, err
}

func (p podman) plan(register bool, block string) (plan Plan, err error) {
	plan.Summary = "Podman runs csbx-runtime in runc's place"
	block += "[engine.runtimes]\n"
	for _, r := range runtimeNames {
		program := p.host.runtimePath()
		if r.profile != "" {
			program = filepath.Join(podmanScripts, r.name)
			script, err := configedit.Read(p.host.file(program))
			if err != nil {
				return plan, err
			}
			script.New, script.Generated = nil, true
			if register {
				script.New = fmt.Appendf(nil, "#!/bin/sh\nexec %s --profile %s \"$@\"\n", shellQuote(p.host.runtimePath()), r.profile)
			}
			plan.add(script)
		}
		block += fmt.Sprintf("%s = [%q]\n", r.name, program)
	}
	if !register {
		block = ""
	}
	change, err := configedit.SetBlock(p.host.file(podmanDropIn), block)
	plan.add(change)
	return plan, err
}

func shellQuote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
