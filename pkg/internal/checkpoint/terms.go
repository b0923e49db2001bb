package checkpoint

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Terms has a digest of each setting that a guest takes on once and for all. A
// clone has the saved ones whatever its bundle says, so a bundle that says
// otherwise is refused.
//
// They come from the bundle as its engine wrote it, and not from the plan, which
// differs between releases.
type Terms map[Term]string

// Term identifies a setting, by its path in config.json if it has one. It is
// stored, so it never changes.
type Term string

// The terms that are not in config.json.
const (
	// BindFlags and RootFlags are those of the mounts on the host that hold the sources.
	BindFlags Term = "host.bindFlags"
	RootFlags Term = "host.rootFlags"
	// CommandLimits are those that make a run of the container's command.
	CommandLimits Term = "command.limits"
)

const (
	mountList Term = "mounts"
	// mountPrefix is followed by a destination.
	mountPrefix = "mounts:"
)

// describe words a term for a message.
func (t Term) describe() string {
	switch t {
	case BindFlags:
		return "the flags of the binds' mounts on the host"
	case RootFlags:
		return "the flags of the root's mount on the host"
	case CommandLimits:
		return "the limits of its command"
	case mountList:
		return "the list of mounts"
	}
	if destination, ok := strings.CutPrefix(string(t), mountPrefix); ok {
		return fmt.Sprintf("the mount on %q", destination)
	}
	return string(t)
}

// UnmarshalText also reads the sentences under which 0.2.0 stored some terms, in
// checkpoints and in the state of its sandboxes. They are data, and not messages.
func (t *Term) UnmarshalText(text []byte) error {
	switch *t = Term(text); *t {
	case "the flags of the binds' mounts on the host":
		*t = BindFlags
	case "the flags of the root's mount on the host":
		*t = RootFlags
	case "the limits of its command":
		*t = CommandLimits
	case "the list of mounts":
		*t = mountList
	}
	quoted, isMount := strings.CutPrefix(string(text), "the mount on ")
	if !isMount {
		return nil
	}
	destination, err := strconv.Unquote(quoted)
	*t = Term(mountPrefix + destination)
	return err
}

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
		Set(t, Term(mountPrefix+destination), layers)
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
	Set(t, mountList, slices.Sorted(maps.Keys(mounts)))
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
func Set[Value any](t Terms, name Term, value Value) {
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

// unlike describes the saved settings that other does not share. A setting that
// only a later release records cannot be told.
func (t Terms) unlike(other Terms) (descriptions []string) {
	for name, digest := range t {
		if digest != other[name] {
			descriptions = append(descriptions, name.describe())
		}
	}
	slices.Sort(descriptions)
	return descriptions
}
