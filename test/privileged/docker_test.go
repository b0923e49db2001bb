package privileged

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestDockerInDocker(t *testing.T) {
	b := newJob(t, fixture.CI, fixture.PatientDockerd...)
	b.Volume(store)
	daemon := b.Start()
	for _, step := range fixture.InnerDocker {
		if expectOutput(t, b, step.Script, step.Output); t.Failed() {
			t.Fatalf("dockerd said:\n%s", fixture.ReadFile(t, daemon.StderrPath))
		}
	}
}
