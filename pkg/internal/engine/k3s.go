package engine

import (
	"bytes"
	"fmt"
	"path/filepath"
	"regexp"

	"github.com/csbx/csbx/pkg/internal/configedit"
)

// k3sBase is a template that renders as k3s's own. It is outside of csbx's block,
// so that it stays for whatever the operator adds later.
const k3sBase = "# csbx made this file, and removes it if nothing else is added.\n{{ template \"base\" . }}\n"

// k3s writes containerd's config.toml at each start, from a template if there is one.
type k3s struct {
	host Host
	dir  string
}

// K3sConfig returns the file that k3s writes for the containerd whose root is DATA_DIR/agent/containerd.
func K3sConfig(rootDir string) string { return filepath.Join(rootDir, "../etc/containerd/config.toml") }

// K3s returns the containerd of k3s, for which k3s writes the file at path.
func (h Host) K3s(path string) Engine { return k3s{h, h.file(filepath.Dir(path))} }

func (k3s) Name() string { return "k3s" }

// read returns the template that k3s uses or would use, and what it last rendered.
func (k k3s) read() (template configedit.Change, rendered *configedit.TOML, err error) {
	config, err := configedit.Read(filepath.Join(k.dir, "config.toml"))
	if err == nil && config.Old == nil {
		err = fmt.Errorf("k3s has not written %s", config.Path)
	}
	if err != nil {
		return template, nil, err
	}
	if rendered, err = configedit.ParseTOML(config.Path, config.Old); err != nil {
		return template, nil, err
	}
	v2, err := configedit.Read(filepath.Join(k.dir, "config.toml.tmpl"))
	if err != nil {
		return template, nil, err
	}
	v3, err := configedit.Read(filepath.Join(k.dir, "config-v3.toml.tmpl"))
	// A k3s with containerd 2 prefers v3, so a new v3 would hide the operator's v2.
	// One with containerd 1.7 knows only v2.
	if rendered.Integer("version") >= 3 && (v3.Old != nil || v2.Old == nil) {
		return v3, rendered, err
	}
	return v2, rendered, err
}

// Register leaves the default runtime to k3s's own --default-runtime.
func (k k3s) Register(bool) (plan Plan, err error) {
	if err := k.host.needShims(); err != nil {
		return plan, err
	}
	template, rendered, err := k.read()
	if err != nil {
		return plan, err
	}
	text := template.Old
	if text == nil {
		text = []byte(k3sBase)
	}
	own, err := configedit.WithLines(template.Path, text, "")
	if err != nil {
		return plan, err
	}
	// A template is no TOML, and the rendered file may be older than the template.
	block, notes := k.host.handlerTables(rendered.Integer("version"), func(name string) bool {
		return regexp.MustCompile(`(?m)^[^#\n]*runtimes\.["']?` + name + `["']?[\].]`).Match(own)
	})
	plan.Notes = notes
	if template.New, err = configedit.WithLines(template.Path, text, block); err != nil {
		return plan, err
	}
	plan.add(template)
	if template.Needed() {
		plan.Loaded, err = rendered.WithBlock(block)
	}
	return plan, err
}

func (k k3s) Unregister() (plan Plan, err error) {
	template, rendered, err := k.read()
	if err != nil || template.Old == nil {
		return plan, err
	}
	if template.New, err = configedit.WithLines(template.Path, template.Old, ""); err != nil {
		return plan, err
	}
	if bytes.Equal(template.New, []byte(k3sBase)) {
		template.New = nil
	}
	plan.add(template)
	plan.Loaded, err = rendered.WithBlock("")
	return plan, err
}
