package conformance

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/known"
)

// exceptions are the programs that look at the container's namespaces or
// cgroups from the host, where there are only the VM's. docs/internals/conformance.md
// lists the same.
var exceptions = known.List{
	"it reads pids.max on the host, where that bounds the VMM's threads": {"delete_resources", "linux_cgroups_pids", "linux_cgroups_relative_pids"},
	"it reads the CPU quota on the host, where the VM has one CPU more":  {"linux_cgroups_cpus", "linux_cgroups_relative_cpus"},
	"it expects the container in the host's namespaces":                  {"linux_ns_itype"},
	"it expects the container in namespaces that it made on the host":    {"linux_ns_path"},
	"it looks for new user and cgroup namespaces on the host":            {"linux_ns_nopath"},
}

// TestValidation requires of csbx every program that passes on runc.
func TestValidation(t *testing.T) {
	suite := daemon.Cached(t, "runtime-tools")
	programs, err := os.ReadDir(filepath.Join(suite, "programs"))
	fixture.Check(t, err)
	// One folder for all, so that a snapshot serves every program.
	config := filepath.Join(t.TempDir(), "config.toml")
	settings := fmt.Sprintf("max_cpus = 1\ndefault_memory = \"256MiB\"\ndata_dir = %q\n", t.TempDir())
	fixture.WriteFile(t, config, settings, 0o644)

	score := known.NewScore(t, exceptions)
	for _, program := range programs {
		name := program.Name()
		t.Run(name, func(t *testing.T) {
			want, _ := validate(t, suite, name, "RUNTIME=runc")
			score.Compare(t, name, known.Outcome{Passed: want.fault == "", Output: want.fault}, func() known.Outcome {
				got, output := validate(t, suite, name, "RUNTIME=csbx-runtime", "CSBX_CONFIG="+config)
				t.Logf("checks that pass: %d on runc, %d on csbx", want.passed, got.passed)
				return known.Outcome{Passed: got.fault == "" && got.passed >= want.passed, Output: got.fault + "\n" + output}
			})
		})
	}
}

// validate runs a program in namespaces of its own: some leave containers and mounts behind.
func validate(t *testing.T, suite, program string, env ...string) (outcome, string) {
	t.Helper()
	host := daemon.NewHost(t)
	host.Env = append(append(host.Env, env...), "TMPDIR="+host.Dir)
	result := host.Run(t, "", "env", "--chdir", suite, "./programs/"+program)
	o := readTAP(result.Stdout)
	if result.Status != 0 {
		o.fault = fmt.Sprintf("exit status %d: %s", result.Status, result.Stderr)
	}
	return o, result.Stdout + result.Stderr
}
