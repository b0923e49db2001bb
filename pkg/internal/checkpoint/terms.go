package checkpoint

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Terms has a digest of each setting that a guest takes on once and for all, by
// its name in config.json. A clone has the saved ones whatever its bundle says,
// so a bundle that says otherwise is refused.
//
// They come from the bundle as its engine wrote it, and not from the plan, which
// differs between releases.
type Terms map[string]string

// TermsOf reads a spec. The order of a list does not count, since engines vary it.
func TermsOf(spec *specs.Spec) Terms {
	t, process, linux := Terms{}, spec.Process, spec.Linux
	caps := cmp.Or(process.Capabilities, &specs.LinuxCapabilities{})
	var namespaces []specs.LinuxNamespaceType
	for _, namespace := range linux.Namespaces {
		namespaces = append(namespaces, namespace.Type)
	}
	mounts := map[string][]specs.Mount{}
	for _, m := range spec.Mounts {
		// Podman writes either, and both are the default.
		m.Options = slices.DeleteFunc(slices.Clone(m.Options), func(option string) bool { return option == "private" || option == "rprivate" })
		m.Source = ""
		mounts[m.Destination] = append(mounts[m.Destination], m)
	}
	for destination, layers := range mounts {
		Set(t, fmt.Sprintf("the mount on %q", destination), layers)
	}
	user := process.User
	user.AdditionalGids = slices.Sorted(slices.Values(user.AdditionalGids))

	Set(t, "process.terminal", process.Terminal)
	Set(t, "process.user", user)
	Set(t, "process.noNewPrivileges", process.NoNewPrivileges)
	Set(t, "process.capabilities", [][]string{
		unordered(caps.Bounding), unordered(caps.Effective), unordered(caps.Inheritable), unordered(caps.Permitted), unordered(caps.Ambient),
	})
	Set(t, "process.rlimits", unordered(process.Rlimits))
	Set(t, "root.readonly", spec.Root.Readonly)
	Set(t, "the list of mounts", slices.Sorted(maps.Keys(mounts)))
	Set(t, "linux.namespaces", unordered(namespaces))
	Set(t, "linux.uidMappings", unordered(linux.UIDMappings))
	Set(t, "linux.gidMappings", unordered(linux.GIDMappings))
	Set(t, "linux.devices", unordered(linux.Devices))
	Set(t, "linux.maskedPaths", unordered(linux.MaskedPaths))
	Set(t, "linux.readonlyPaths", unordered(linux.ReadonlyPaths))
	Set(t, "linux.sysctl", linux.Sysctl)
	Set(t, "linux.seccomp", linux.Seccomp)
	Set(t, "linux.resources.devices", cmp.Or(linux.Resources, &specs.LinuxResources{}).Devices)
	return t
}

// Set adds a setting.
func Set[Value any](t Terms, name string, value Value) {
	text := encode(value)
	if text == "[]" || text == "{}" {
		text = "null"
	}
	sum := sha256.Sum256([]byte(text))
	t[name] = fmt.Sprintf("%x", sum[:12])
}

func encode[Value any](value Value) string {
	text, _ := json.Marshal(value) // It was JSON before.
	return string(text)
}

func unordered[Item any](list []Item) (encoded []string) {
	for _, item := range list {
		encoded = append(encoded, encode(item))
	}
	slices.Sort(encoded)
	return encoded
}

// unlike lists the saved settings that other does not share. A setting that only a
// later release records cannot be told.
func (t Terms) unlike(other Terms) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(t)), func(name string) bool { return t[name] == other[name] })
}
