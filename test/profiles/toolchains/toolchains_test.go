// Package toolchains builds real projects under the C profiles.
package toolchains

import (
	_ "embed"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

//go:embed build.sh
var buildScript string

func TestToolchains(t *testing.T) {
	for _, release := range []string{"bookworm", "trixie"} {
		for _, compiler := range []string{"gcc", "clang"} {
			for _, tc := range []struct {
				name string
				want []string
			}{
				{"zlib", []string{"zlib test OK", "zlib shared test OK"}},
				{"libyaml", []string{"PASS: test-reader", "# FAIL:  0"}},
				{"cjson", []string{"100% tests passed"}},
			} {
				t.Run(release+"/"+compiler+"/"+tc.name, func(t *testing.T) {
					b := fixture.New(t, fixture.Image("tools-"+release), "sh", "-c", buildScript, "sh", compiler, tc.name)
					b.Flags = []string{"--profile", "c-build"}
					b.Bind(fixture.Cached("src"), "/src", "ro")
					got := b.Run()
					for _, want := range tc.want {
						if got.Status != 0 || !strings.Contains(got.Stdout, want) {
							t.Fatalf("want %q, got status %d:\n%s\n%s", want, got.Status, got.Stdout, got.Stderr)
						}
					}
					// A configure script would take a killed child for a missing feature.
					report := fixture.Decode[struct{ Verdict string }](t, b.Must("report", b.ID))
					if report.Verdict != "" {
						t.Errorf("a guard was met: %s", report.Verdict)
					}
				})
			}
		}
	}
}
