package outside

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	pythonImage = "docker.io/library/csbx-test-python:latest"
	confined    = "csbx-c-build"
)

// startDocker returns a host whose Docker has the runtime for c-build, and an image
// with Python and the programs.
func startDocker(t *testing.T, programs ...string) *daemon.Host {
	t.Helper()
	h := daemon.NewHost(t, "sid")
	plugins := daemon.Cached(t, "engines/sid/usr/libexec/docker/cli-plugins")
	h.WriteFile(t, h.Dir+"/.docker/config.json", fmt.Sprintf(`{"cliPluginsExtraDirs": [%q]}`, plugins))
	h.StartContainerd(t, "")
	h.StartDocker(t, fmt.Sprintf(`{"runtimes": {%q: {"runtimeType": "io.containerd.%[1]s.v2"}}}`, confined))
	h.Must(t, "docker", "load", "-i", daemon.Image{Name: pythonImage, Root: "python-bookworm", Programs: programs}.Save(t))
	return h
}

// runPython runs a script of testdata in a harness's environment, and returns its output.
func runPython(t *testing.T, h *daemon.Host, environment, script string, args ...string) string {
	t.Helper()
	path, err := filepath.Abs(filepath.Join("testdata", script))
	fixture.Check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 10*daemon.Patience())
	defer cancel()
	output, err := h.Command(ctx, append([]string{environment + "/bin/python", path}, args...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
	return string(output)
}

// inspectCompose is the file that Inspect writes for a task that has none, with a runtime.
const inspectCompose = `services:
  default:
    image: %s
    x-local: true
    runtime: %s
    command: tail -f /dev/null
    init: true
    network_mode: none
    stop_grace_period: 1s
`

var inspectResult = regexp.MustCompile(`(?m)^(test_\w+|kernel) (.*)$`)

func TestInspect(t *testing.T) {
	environment := suite(t, "inspect-ai")
	h := startDocker(t)
	// Root can read and write any file.
	failAsRoot := []string{"test_read_file_not_allowed", "test_write_binary_file_without_permissions", "test_write_text_file_without_permissions"}
	for _, runtime := range []string{"runc", confined} {
		t.Run(runtime, func(t *testing.T) {
			file := filepath.Join(h.Dir, runtime, "compose.yaml")
			h.WriteFile(t, file, fmt.Sprintf(inspectCompose, pythonImage, runtime))
			results := map[string]string{}
			for _, line := range inspectResult.FindAllStringSubmatch(runPython(t, h, environment, "inspect_checks.py", file), -1) {
				results[line[1]] = line[2]
			}
			fixture.Expect(t, "it ran on the host's kernel", results["kernel"] == h.Must(t, "uname", "-r"), runtime == "runc")
			delete(results, "kernel")
			fixture.Expect(t, "the number of checks", len(results), 50)
			for _, name := range slices.Sorted(maps.Keys(results)) {
				if (results[name] == "ok") == slices.Contains(failAsRoot, name) {
					t.Errorf("%s: %s", name, results[name])
				}
			}
		})
	}
}

// TestSWEReX reaches its server through a published port.
func TestSWEReX(t *testing.T) {
	environment, server := suite(t, "swe-rex"), filepath.Join(t.TempDir(), "swerex-remote")
	fixture.WriteFile(t, server, "#!/bin/sh\nPYTHONPATH=/opt/swe-rex exec python3 /opt/swe-rex/bin/swerex-remote \"$@\"\n", 0o755)
	h := startDocker(t, server)
	output := runPython(t, h, environment, "swerex_session.py", pythonImage, "--runtime", confined, "-v", environment+"/image:/opt/swe-rex:ro")
	if got := strings.TrimSpace(fixture.ReadFile(t, h.Dir+"/result.json")); got != `{"command": "written", "session": "/.csbx"}` {
		t.Errorf("got %s\n%s", got, output)
	}
}
