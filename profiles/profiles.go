// Package profiles holds the profiles that csbx ships.
package profiles

import "embed"

// Files holds NAME.toml for each profile, and the additions that /.csbx/run
// --sanitize and an exported seccomp list need.
//
//go:embed *.toml
var Files embed.FS
