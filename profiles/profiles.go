// Package profiles holds the profiles that csbx ships.
package profiles

import "embed"

// Files holds NAME.toml for each profile, and the additions that an exported
// seccomp list needs.
//
//go:embed *.toml
var Files embed.FS
