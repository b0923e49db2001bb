package toolchains

import (
	_ "embed"
	"encoding/json"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/profiles/programs"
)

//go:embed builders.sh
var buildersScript string

func TestPrograms(t *testing.T) {
	for _, release := range []string{"bookworm", "trixie"} {
		t.Run(release, func(t *testing.T) {
			b := fixture.New(t, fixture.Image("tools-"+release), "sleep", "86400")
			b.Flags = []string{"--profile", "c-build"}
			programs.Mount(t, b)
			b.Start()

			t.Run("honest", func(t *testing.T) {
				b := b.In(t)
				if got := b.Output("bash /programs/everyday.sh"); !strings.HasPrefix(got, "ran ") {
					t.Error(got)
				}
				if got := b.Output(buildersScript); !strings.Contains(got, "direct_cache_hit\t1") {
					t.Error(got)
				}
				report := fixture.Decode[struct{ Events []json.RawMessage }](t, b.Must("report", b.ID))
				if len(report.Events) > 0 {
					t.Errorf("guards were met: %s", report.Events)
				}
			})
			for _, compiler := range []string{"gcc", "clang"} {
				t.Run(compiler, func(t *testing.T) {
					b := b.In(t)
					b.Output("set -e; cd /programs; cc='" + compiler + ` -w -g'
						$cc -O2 -o pie crash.c; $cc -static -o static crash.c`)
					programs.Check(t, b, programs.Crashes("pie"))
					programs.Check(t, b, programs.Crashes("static"))
				})
			}
		})
	}
}
