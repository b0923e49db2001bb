// Package version says which build of csbx this is.
package version

// Release is the version of csbx.
const Release = "0.3.0"

// Commit is the source revision. The linker sets it.
var Commit = "unknown"
