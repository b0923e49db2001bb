// Package toolchains builds real projects under the C profiles.
package toolchains

import (
	_ "embed"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

var (
	//go:embed build.sh
	buildScript string
	//go:embed debug.sh
	debugScript string
)

func TestToolchains(t *testing.T) {
	for _, release := range []string{"bookworm", "trixie"} {
		for _, compiler := range []string{"gcc", "clang"} {
			for _, tc := range []struct {
				name, profile, script string
				want                  []string
			}{
				{"debug", "c-debug", debugScript, []string{"420 byte(s) leaked", "Breakpoint 1, lose (size=42)"}},
				{"zlib", "c-build", buildScript, []string{"zlib test OK", "zlib shared test OK"}},
				{"libyaml", "c-build", buildScript, []string{"PASS: test-reader", "# FAIL:  0"}},
				{"cjson", "c-build", buildScript, []string{"100% tests passed"}},
			} {
				t.Run(release+"/"+compiler+"/"+tc.name, func(t *testing.T) {
					b := fixture.New(t, fixture.Image("tools-"+release), "sh", "-c", tc.script, "sh", compiler, tc.name)
					b.Flags = []string{"--profile", tc.profile}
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
