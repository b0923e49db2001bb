// Package outside runs other people's suites on runc and on csbx. What passes on
// runc must pass on csbx, unless differences_test.go says why it may not.
package outside

import (
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

// suite returns the folder in which make has built the pinned version of a suite.
func suite(t *testing.T, name string) string {
	t.Helper()
	dir := fixture.Suite(name)
	if dir == "" {
		t.Skipf("this test needs %s: run it through `make test-outside`", name)
	}
	return dir
}

// runc returns the runtime to compare with: the one that the bats tests were written for.
func runc(t *testing.T) string {
	t.Helper()
	return filepath.Join(suite(t, "runc"), "runc")
}
