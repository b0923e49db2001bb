package shim

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// spec is the little that the shim reads of a bundle's config.json.
type spec struct {
	Annotations map[string]string `json:"annotations"`
	Linux       struct {
		CgroupsPath string                 `json:"cgroupsPath"`
		Namespaces  []specs.LinuxNamespace `json:"namespaces"`
	} `json:"linux"`
}

func readSpec(bundle string) (spec, error) {
	var s spec
	path := filepath.Join(bundle, "config.json")
	data, err := os.ReadFile(path)
	if err != nil {
		return s, err
	}
	if err := json.Unmarshal(data, &s); err != nil {
		return s, fmt.Errorf("parse %s: %w", path, err)
	}
	return s, nil
}

// usesSystemd reports whether the cgroup is named in systemd's form,
// slice:prefix:name. Engines tell only runc's own shim which driver they use.
func (s spec) usesSystemd() bool {
	return strings.Count(s.Linux.CgroupsPath, ":") == 2 && !filepath.IsAbs(s.Linux.CgroupsPath)
}

// ownsPidNamespace reports whether the first process takes the others with it.
func (s spec) ownsPidNamespace() bool {
	return slices.Contains(s.Linux.Namespaces, specs.LinuxNamespace{Type: specs.PIDNamespace})
}
