package kubernetes

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/manual"
)

// The guide's commands are run by test/cluster, which is a long suite.
func TestTheGuideCanBeFollowed(t *testing.T) {
	fixture.Check(t, manual.Guide{Path: "../../docs/guides/kubernetes.md"}.Check())
}
