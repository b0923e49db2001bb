package engine

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/csbx/csbx/pkg/internal/configfile"
)

const (
	podmanDropIn = "/etc/containers/containers.conf.d/50-csbx.conf"
	// Podman gives a runtime no arguments of the operator's, so a script in this
	// folder pins each profile.
	podmanScripts = "/etc/csbx/podman"
)

// podman reads its configuration at every call.
type podman struct{ host Host }

func (podman) Name() string   { return "podman" }
func (podman) Reload() string { return "" }

func (p podman) Register() (Plan, error)   { return p.plan(true) }
func (p podman) Unregister() (Plan, error) { return p.plan(false) }

func (p podman) plan(register bool) (plan Plan, err error) {
	plan.Summary = "Podman runs csbx-runtime in runc's place"
	block := "[engine.runtimes]\n"
	for _, r := range runtimeNames {
		program := p.host.runtimePath()
		if r.profile != "" {
			program = filepath.Join(podmanScripts, r.name)
			script, err := configfile.Read(p.host.file(program))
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
	change, err := configfile.SetBlock(p.host.file(podmanDropIn), block)
	plan.add(change)
	return plan, err
}

func shellQuote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
