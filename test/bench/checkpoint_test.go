package bench

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// savedIdle returns a container that has been set up by one exec, and its checkpoint.
func savedIdle(b *testing.B, s subject) (bundle *fixture.Bundle, image string) {
	bundle = idle(b, s)
	bundle.Must("exec", bundle.ID, "true")
	took := milliseconds(func() { image = bundle.Checkpoint() })
	info, err := os.Stat(filepath.Join(image, fixture.CheckpointFile))
	fixture.Check(b, err)
	row("checkpoint, "+s.name, "ms", []float64{took})
	row("its file", "MiB", []float64{float64(info.Size()) / (1 << 20)})
	return bundle, image
}

func restoreAndExec(b *testing.B, s subject) func() float64 {
	bundle, image := savedIdle(b, s)
	measure := func() float64 {
		defer bundle.Must("delete", "--force", bundle.ID)
		return milliseconds(func() {
			bundle.Restore(image)
			bundle.Must("exec", bundle.ID, "true")
		})
	}
	row("the first restore, which unpacks it, and an exec", "ms", []float64{measure()})
	return measure
}

func BenchmarkRestore(b *testing.B) {
	heading(b, "A restore, to the end of a first exec")
	samples := inRounds(runs(11), restoreAndExec(b, csbx("no profile")), restoreAndExec(b, csbx("under c-build", "--profile", "c-build")))
	row("restore and exec, no profile", "ms", samples[0])
	row("restore and exec, under c-build", "ms", samples[1])
}
