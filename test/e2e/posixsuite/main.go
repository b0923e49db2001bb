// Posixsuite runs go-fuse's POSIX cases in TMPDIR. The end-to-end tests run it
// in a guest, on a bind mount.
package main

import (
	"maps"
	"regexp"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"
)

func main() {
	var tests []testing.InternalTest
	for _, name := range slices.Sorted(maps.Keys(posixtest.All)) {
		if name == "FcntlFlockLocksFile" {
			// It expects a process to conflict with its own lock, and so fails on a local file system too.
			continue
		}
		tests = append(tests, testing.InternalTest{Name: name, F: func(t *testing.T) { posixtest.All[name](t, t.TempDir()) }})
	}
	testing.Main(regexp.MatchString, tests, nil, nil)
}
