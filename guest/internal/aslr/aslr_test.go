package aslr

import (
	"os"
	"testing"

	"github.com/csbx/csbx/test/unit"
)

func TestTheFirstContainerDecides(t *testing.T) {
	for fixed, want := range map[bool]string{false: "2", true: "0"} {
		var s Setting
		sysctl := t.TempDir() + "/sysctl"
		unit.Check(t, os.WriteFile(sysctl, []byte("2"), 0o600))
		unit.Check(t, s.admit(fixed, sysctl))
		if s.admit(!fixed, sysctl) == nil {
			t.Errorf("after %t, the other is admitted", fixed)
		}
		unit.Check(t, s.admit(fixed, sysctl))
		if got, _ := os.ReadFile(sysctl); string(got) != want {
			t.Errorf("fixed is %t, and the sysctl is %s", fixed, got)
		}
	}
}
