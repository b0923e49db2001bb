// Package guides follows the README and each guide on a workstation of its own, as an
// ordinary user, and compares what the commands print with the page.
package guides

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/manual"
)

const checkout = "../.."

// varies finds the versions of the kernel, csbx and Docker, the VMM, pids, addresses and measurements.
const varies = `\d+\.\d+\.\d+\S*-cloud-amd64|csbx(_| \()[\d.]+|Docker \d+|VMM is \w+|pid \d+|==\d+==|0x[0-9a-f]+|\bin [\d.]+ ?m?s( and \d+ KiB)?`

// followed has the pages that a test of this package follows.
var followed []manual.Guide

// register takes a guide whose Path starts at the checkout, and whose Varies is only its own.
func register(g manual.Guide) manual.Guide {
	pattern := varies
	if g.Varies != nil {
		pattern += "|" + g.Varies.String()
	}
	g.Path, g.Varies = filepath.Join(checkout, g.Path), regexp.MustCompile(pattern)
	followed = append(followed, g)
	return g
}

func TestEveryCommandIsRun(t *testing.T) {
	pages, err := filepath.Glob(checkout + "/docs/guides/*.md")
	fixture.Check(t, err)
	for _, page := range append(pages, checkout+"/README.md") {
		i := slices.IndexFunc(followed, func(g manual.Guide) bool { return g.Path == page })
		switch {
		case i >= 0:
			if err := followed[i].Check(); err != nil {
				t.Error(err)
			}
		case !followedElsewhere(t, page):
			t.Errorf("no test follows %s", page)
		}
	}
}

// followedElsewhere tells whether another package of tests, such as one that has a cluster, opens the page as a guide.
func followedElsewhere(t *testing.T, page string) bool {
	tests, err := filepath.Glob("../*/*_test.go")
	fixture.Check(t, err)
	return slices.ContainsFunc(tests, func(file string) bool {
		source := fixture.ReadFile(t, file)
		return strings.Contains(source, "manual.Guide{") && strings.Contains(source, ".Open(") && strings.Contains(source, `"`+page+`"`)
	})
}
