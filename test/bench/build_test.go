package bench

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// libyamlSteps returns the commands that build the library. They do not
// optimise, which gives the file system the largest share that it can have.
func libyamlSteps(b *testing.B) (steps []string) {
	const compile = `gcc -c -I../include -DYAML_VERSION_MAJOR=0 -DYAML_VERSION_MINOR=2 -DYAML_VERSION_PATCH=5 -DYAML_VERSION_STRING=\"0.2.5\" `
	sources, err := filepath.Glob(fixture.Cached("src", "libyaml", "src", "*.c"))
	fixture.Check(b, err)
	for _, source := range sources {
		steps = append(steps, "cd /src/src && "+compile+filepath.Base(source))
	}
	return append(steps, "cd /src/src && ar rcs libyaml.a *.o && gcc -shared -o libyaml.so -L. -lyaml")
}

// builder is a fresh container with the toolchain in its image, and the source
// in a bind mount.
type builder struct {
	*fixture.Bundle
	source string
	// root is where its steps run.
	root string
}

func newBuilder(b *testing.B, s subject, script string) *builder {
	bundle := fixture.New(b, fixture.GCC, "sh", "-c", script)
	s.apply(bundle)
	source := bundle.Volume("/src")
	onHost(b, `cp -a "$1"/src "$1"/include "$2"`, fixture.Cached("src", "libyaml"), source)
	return &builder{Bundle: bundle, source: source}
}

func startBuilder(b *testing.B, s subject) *builder {
	made := newBuilder(b, s, "sleep 1d")
	made.Start()
	return made
}

// startOnTmpfs starts a builder that has copied toolchain and source to its memory.
func startOnTmpfs(b *testing.B) *builder {
	made := newBuilder(b, csbx(""), "sleep 1d")
	made.root = "/m"
	made.Spec.Mounts = append(made.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: made.root, Options: []string{"size=1g", "dev"}})
	onHost(b, `tar -C "$1" -cf "$2/root.tar" --exclude=usr/share --exclude=lto1 --exclude='lto-dump*' --exclude='*-lto-dump*' --exclude='*san.*' bin lib lib64 usr etc`,
		made.Rootfs, made.source)
	made.Start()
	made.Output("set -e; cd /m; tar xf /src/root.tar; mkdir tmp dev src; mknod dev/null c 1 3; cp -a /src/src /src/include src")
	fixture.Check(b, os.Remove(made.source+"/root.tar"))
	return made
}

// step returns the seconds that a command takes, without those of the exec.
func (bd *builder) step(b *testing.B, command string) float64 {
	args := []string{"exec", bd.ID}
	if bd.root != "" {
		args = append(args, "/usr/sbin/chroot", bd.root)
	}
	return seconds(b, bd.Call(append(args, "sh", "-c", timed(command))...))
}

// inTurns runs the steps in each of the containers that start makes anew for a
// round. It returns, by container, the seconds of each round.
func inTurns(b *testing.B, rounds int, steps []string, start func() []*builder) map[int][]float64 {
	samples := map[int][]float64{}
	for round := range rounds {
		builders := start()
		totals := make([]float64, len(builders))
		// A shared host's speed drifts by more than the targets allow, so the
		// builders take turns at each step, and each is first equally often.
		for n, command := range steps {
			for turn := range builders {
				i := (round + n + turn) % len(builders)
				totals[i] += builders[i].step(b, command)
			}
		}
		for i, done := range builders {
			samples[i] = append(samples[i], totals[i])
			done.Must("delete", "--force", done.ID)
		}
	}
	return samples
}

func BenchmarkBuild(b *testing.B) {
	heading(b, "Building libyaml in a fresh container: toolchain in the image, source in a bind mount")
	steps := libyamlSteps(b)
	samples := inTurns(b, runs(7), steps, func() []*builder {
		return []*builder{startOnTmpfs(b), startBuilder(b, csbx("")), startBuilder(b, csbx("", "--profile", "c-build"))}
	})
	tmpfs := row("the same guest, with both on tmpfs", "s", samples[0])
	shared, confined := row("csbx", "s", samples[1]), row("csbx under c-build", "s", samples[2])
	for _, s := range others() {
		row(s.name, "s", repeat(runs(3), func() float64 { return seconds(b, newBuilder(b, s, timed(strings.Join(steps, " && "))).Run()) }))
	}
	atMost("csbx / tmpfs", shared/tmpfs, 1.25)
	atMost("under c-build / tmpfs", confined/tmpfs, 1.15)
}
