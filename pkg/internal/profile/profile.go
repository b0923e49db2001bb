// Package profile loads the profiles for untrusted C, narrows a container's
// spec to one, and compiles its system-call filters.
package profile

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/stricttoml"
	"github.com/csbx/csbx/profiles"
)

// Annotation names the profile that a container asks for.
const Annotation = "io.csbx.profile"

// The built-in profiles.
const (
	Run   = "c-run"
	Build = "c-build"
	Debug = "c-debug"
)

// Names lists the built-in profiles. Each allows all that those before it do.
func Names() []string { return []string{Run, Build, Debug} }

// maxFileSize bounds a profile file, in bytes.
const maxFileSize = 256 << 10

// unlimited is above every limit, so that the stricter of two is the lesser.
const unlimited = math.MaxInt64

// Profile is a complete policy.
type Profile struct {
	// Name is a built-in profile's name, or a file's base name.
	Name string
	// Origin tells it from others of that name.
	Origin Origin
	// Text is the file that the profile was loaded from.
	Text []byte
	Disk Disk
	// Egress lists the destinations that the profile opens.
	Egress []string
	// Accept may connect in.
	Accept egress.Clients
	// FixedAddresses turns off the guest's address randomisation.
	FixedAddresses bool

	// builtin is the built-in profile that this one is or extends.
	builtin string
	limits  limits
	rules   rules
}

// Origin lists the profiles that a profile is the intersection of: a built-in one
// by its name, and a file by its digest.
type Origin []string

// Within tells whether a profile is known to allow nothing that outer does not.
func (o Origin) Within(outer Origin) bool {
	return !slices.ContainsFunc(outer, func(bound string) bool {
		return !slices.ContainsFunc(o, func(part string) bool {
			rank := slices.Index(Names(), part)
			return part == bound || rank >= 0 && rank < slices.Index(Names(), bound)
		})
	})
}

// Disk bounds the root's changes, and separately the writes to read-write mounts.
type Disk struct {
	Bytes, BytesPerSecond, IOPS int64
	// DiscardRoot keeps the root's changes in the guest, even if an engine has a layer for them.
	DiscardRoot bool
}

// The values of disk.root.
const (
	RootKeep    = "keep"
	RootDiscard = "discard"
)

type limits struct {
	memory, addressSpace int64
	cpus                 float64
	pids, openFiles      int64
	cpuTime, wallClock   time.Duration
}

// Select returns the profile for a container, or nil if it has none. pinned is
// the operator's choice, a name or a file. annotation is the container's own,
// and may only narrow it.
func Select(pinned, annotation string) (*Profile, error) {
	var ceiling *Profile
	if pinned != "" {
		var err error
		if ceiling, err = Load(pinned); err != nil {
			return nil, err
		}
	}
	if annotation == "" || ceiling != nil && annotation == ceiling.builtin {
		return ceiling, nil
	}
	asked, err := builtin(annotation)
	switch {
	case err != nil:
		return nil, fmt.Errorf("annotation %s: %w", Annotation, err)
	case ceiling == nil:
		return asked, nil
	case slices.Index(Names(), annotation) > slices.Index(Names(), ceiling.builtin):
		return nil, fmt.Errorf("annotation %s: %s would widen the operator's profile %s; remove the annotation, or use a runtime that has %[2]s",
			Annotation, annotation, ceiling.Name)
	}
	return asked.within(ceiling), nil
}

// IsPath tells a file from a built-in profile. A file's path has a slash or ends
// in .toml, so that none can pose as a built-in one.
func IsPath(nameOrPath string) bool {
	return strings.Contains(nameOrPath, "/") || strings.HasSuffix(nameOrPath, ".toml")
}

// Load returns the built-in profile of that name, or reads a file.
func Load(nameOrPath string) (*Profile, error) {
	if !IsPath(nameOrPath) {
		return builtin(nameOrPath)
	}
	f, err := os.Open(nameOrPath)
	if err != nil {
		return nil, fmt.Errorf("read the profile: %w", err)
	}
	data, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if err = errors.Join(err, f.Close()); err != nil {
		return nil, fmt.Errorf("read the profile: %w", err)
	}
	return parse(nameOrPath, data)
}

func builtin(name string) (*Profile, error) {
	if !slices.Contains(Names(), name) {
		return nil, fmt.Errorf("unknown profile %.64q; the nearest built-in one is %q", name, stricttoml.Nearest(name, Names()))
	}
	data, err := fs.ReadFile(profiles.Files, name+".toml")
	if err != nil {
		return nil, err
	}
	f, err := decode(name+".toml", data)
	if err != nil {
		return nil, err
	}
	p, err := f.resolve()
	if err != nil {
		return nil, err
	}
	p.Name, p.builtin, p.Origin = name, name, Origin{name}
	return p, nil
}

// parse reads a user's own profile.
func parse(path string, data []byte) (*Profile, error) {
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s: a profile may not be over %s", path, stricttoml.Size(maxFileSize))
	}
	f, err := decode(path, data)
	if err != nil {
		return nil, err
	}
	if f.Extends == "" {
		return nil, fmt.Errorf("%s:1:1: a profile file extends a built-in one; start it with extends = %q", path, Build)
	}
	p, err := f.resolve()
	if err != nil {
		return nil, err
	}
	p.Name, p.Origin = filepath.Base(path), Origin{fmt.Sprintf("sha256:%x", sha256.Sum256(data))}
	if call, reason := p.forbiddenCall(); call != "" {
		return nil, f.fault(string(call), reason)
	}
	return p, nil
}

// within returns what both p and the operator's ceiling allow.
func (p *Profile) within(ceiling *Profile) *Profile {
	a, b := p.limits, ceiling.limits
	return &Profile{
		Name:           p.Name,
		Origin:         slices.Concat(p.Origin, ceiling.Origin),
		builtin:        p.builtin,
		Egress:         ceiling.Egress,
		Accept:         p.Accept.Intersect(ceiling.Accept),
		FixedAddresses: p.FixedAddresses && ceiling.FixedAddresses,
		Disk: Disk{
			Bytes:          min(p.Disk.Bytes, ceiling.Disk.Bytes),
			BytesPerSecond: min(p.Disk.BytesPerSecond, ceiling.Disk.BytesPerSecond),
			IOPS:           min(p.Disk.IOPS, ceiling.Disk.IOPS),
			DiscardRoot:    p.Disk.DiscardRoot || ceiling.Disk.DiscardRoot,
		},
		limits: limits{
			memory:       min(a.memory, b.memory),
			addressSpace: min(a.addressSpace, b.addressSpace),
			cpus:         min(a.cpus, b.cpus),
			pids:         min(a.pids, b.pids),
			openFiles:    min(a.openFiles, b.openFiles),
			cpuTime:      min(a.cpuTime, b.cpuTime),
			wallClock:    min(a.wallClock, b.wallClock),
		},
		rules: p.rules.intersect(ceiling.rules),
	}
}
