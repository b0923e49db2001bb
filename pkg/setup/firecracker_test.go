package setup

import (
	"strings"
	"testing"

	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker/release"
)

func TestInstallUpgradesAndNeverDowngrades(t *testing.T) {
	const offered, refused = "would offer to download", "not replaced with the older"
	for _, test := range []struct{ firecracker, jailer, asked, want string }{
		{"v1.18.0", "v1.18.0", "", "which is v1.18.0"},
		{"v1.17.0-dev", "v1.17.0-dev", "", "which is v1.17.0-dev"},
		{"v1.18.0", "", "", refused},
		{"v1.16.1", "v1.18.0", "", refused},
		{"v1.9.0", "v1.9.0", "", offered},
		{"v1.16.1", "v1.16.1", "v1.18.0", offered},
		{"v1.18.0", "", "v1.18.0", offered},
		{"v1.18.0", "v1.18.0", "v1.18.0", "which is v1.18.0"},
		{"v1.18.0", "v1.18.0", "v1.17.0", refused},
	} {
		h := newHost(t, "28.0.0", "/usr/bin", nil)
		for name, version := range map[string]string{"firecracker": test.firecracker, "jailer": test.jailer} {
			if version != "" {
				h.write(files{"firecracker/" + name: "#!/bin/sh\necho Program " + version})
			}
		}
		var output strings.Builder
		i := installer{InstallOptions{DryRun: true, FirecrackerVersion: test.asked, Output: &output}, h.Host, release.Official}
		if test.asked != "" {
			i.release.Tag = test.asked
		}
		if err := i.provideVMM(t.Context(), &settings.Settings{FirecrackerDir: h.Root + "/firecracker"}); err != nil {
			output.WriteString(err.Error())
		}
		if got := output.String(); !strings.Contains(got, test.want) || test.want != offered && strings.Contains(got, offered) {
			t.Errorf("%+v: got %q", test, got)
		}
	}
}
