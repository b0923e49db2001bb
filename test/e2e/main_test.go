// Package e2e tests the command line on real VMs.
package e2e

import (
	"testing"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) {
	container.RunHelper() // For the tests of the Go API.
	fixture.Main(m)
}

// expect compares a result with the whole of what it should be.
func expect(t *testing.T, got, want fixture.Result) {
	t.Helper()
	if got != want {
		t.Errorf("got %v\nwant %v", got, want)
	}
}

// onBoth runs a test on runc, which defines the right result, and on csbx.
func onBoth(t *testing.T, test func(t *testing.T, program string)) {
	for name, program := range map[string]string{"runc": "runc", "csbx": fixture.Runtime(t)} {
		t.Run(name, func(t *testing.T) { test(t, program) })
	}
}
