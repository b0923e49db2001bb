package privileged

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestDockerInDocker(t *testing.T) {
	b := newJob(t, fixture.CI, "dockerd")
	b.Volume(store)
	b.Start()
	for _, step := range fixture.InnerDocker {
		if expectOutput(t, b, step.Script, step.Output); t.Failed() {
			return
		}
	}
}
