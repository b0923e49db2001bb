package container

import (
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/profile"
)

// ProfileNames lists the built-in profiles, narrowest first.
func ProfileNames() []string { return profile.Names() }

// ProfileText checks a profile, given by name or as a file, and returns its text.
func ProfileText(nameOrPath string) ([]byte, error) {
	p, err := profile.Load(nameOrPath)
	if err != nil {
		return nil, err
	}
	return p.Text, nil
}

// ProfileSeccomp returns a profile's system calls as a list for any runtime.
func ProfileSeccomp(nameOrPath string) (*specs.LinuxSeccomp, error) {
	p, err := profile.Load(nameOrPath)
	if err != nil {
		return nil, err
	}
	return p.Seccomp()
}
