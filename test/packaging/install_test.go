// Package packaging installs csbx as a user would, on a host whose /usr and
// /etc are throw-away overlays. `make test-package` runs it.
package packaging

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
)

const (
	helloSource = `#include <stdio.h>
#include <sys/utsname.h>
int main(void) { struct utsname u; uname(&u); printf("hello from %s\n", u.release); }
`
	compileAndRun = "gcc -o /tmp/hello hello.c && /.csbx/run /tmp/hello"
	daemonJSON    = "{\n    \"log-level\": \"info\"\n}\n"
)

// machine is a host that has an engine, and nothing of csbx.
type machine struct {
	*daemon.Host
	checkout string
}

func newMachine(t *testing.T, suite string) *machine {
	t.Helper()
	dist := os.Getenv("CSBX_TEST_DIST")
	if dist == "" {
		t.Skip("this test needs the packages: run it through `make test-package`")
	}
	m := &machine{Host: daemon.NewHost(t, suite), checkout: filepath.Dir(filepath.Dir(daemon.Bin(t, "csbx-runtime")))}
	engines := daemon.Cached(t, "engines/"+suite)
	m.Env = []string{"HOME=" + m.Dir, fmt.Sprintf("PATH=%[1]s/usr/bin:%[1]s/usr/sbin:/run/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", engines)}
	m.Must(t, "sh", "-ec", `
		for dir in usr opt var/log; do
			mkdir -p .host/$dir/upper .host/$dir/work
			mount -t overlay -o lowerdir=/$dir,upperdir=$PWD/.host/$dir/upper,workdir=$PWD/.host/$dir/work overlay /$dir
		done
		rm -f /usr/bin/csbx-runtime /usr/local/bin/csbx-runtime
		cp -r "$0" dist`, dist)
	// The host's /var/lib starts empty.
	if output, err := exec.Command("cp", "-a", "/var/lib/dpkg", m.Path("/var/lib/")).CombinedOutput(); err != nil {
		t.Fatalf("copy dpkg's database: %v: %s", err, output)
	}
	m.WriteFile(t, m.Dir+"/project/hello.c", helloSource)
	if dir := os.Getenv("CSBX_FIRECRACKER_DIR"); dir != "" {
		m.WriteFile(t, "/etc/csbx/config.toml", fmt.Sprintf("firecracker_dir = %q\n", dir))
	}
	return m
}

func (m *machine) shell(t *testing.T, script string) string {
	t.Helper()
	output := m.Must(t, "bash", "-euo", "pipefail", "-c", script)
	t.Logf("$ %s\n%s", script, output)
	return output
}

func (m *machine) hideCheckout(t *testing.T) {
	t.Helper()
	for _, name := range []string{"bin", "cmd", "guest", "pkg", "profiles", "test"} {
		m.Must(t, "mount", "-t", "tmpfs", "-o", "ro", "gone", filepath.Join(m.checkout, name))
	}
	m.Must(t, "mount", "-t", "tmpfs", "-o", "ro", "gone", daemon.Cached(t, "kernel"))
}

// inClone runs make in a new clone, with the caller's caches, and removes the clone.
func (m *machine) inClone(t *testing.T, target string) {
	t.Helper()
	goEnv, err := exec.Command("go", "env", "GOROOT", "GOCACHE", "GOMODCACHE").Output()
	if err != nil {
		t.Fatal(err)
	}
	m.Must(t, append([]string{"bash", "-euc", `
		git config --global safe.directory '*'
		git clone -q "file://$0" csbx
		PATH=$PATH:$3/bin GOCACHE=$4 GOMODCACHE=$5 GOPROXY=off make -C csbx CACHE="$1" "$2"
		rm -rf csbx`, m.checkout, daemon.Cached(t, "."), target}, strings.Split(strings.TrimSpace(string(goEnv)), "\n")...)...)
}

func wantIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%.3000s", part, text)
		}
	}
}

// register runs install twice, and returns what the first run printed.
func (m *machine) register(t *testing.T, runtime string) string {
	t.Helper()
	command := runtime + " install --vmm " + os.Getenv("CSBX_VMM")
	output := m.shell(t, command)
	if again := m.shell(t, command); strings.Contains(again, "changed") || strings.Contains(again, "created") {
		t.Errorf("a second run changed something")
	}
	return output
}

func guestKernel(t *testing.T, m *machine, runtime string) string {
	t.Helper()
	_, release, _ := strings.Cut(m.Must(t, runtime, "--version"), "guest kernel: ")
	if !strings.HasPrefix(release, "6.") || release == m.Must(t, "uname", "-r") {
		t.Fatalf("the guest's kernel is %q, which cannot be told from the host's", release)
	}
	return release
}

func TestInstall(t *testing.T) {
	for _, way := range []struct {
		name, prefix       string
		install, uninstall func(*testing.T, *machine)
	}{{
		"deb", "/usr",
		func(t *testing.T, m *machine) { m.shell(t, "dpkg -i dist/csbx_*.deb && dpkg --verify csbx") },
		func(t *testing.T, m *machine) { m.shell(t, "dpkg --purge csbx") },
	}, {
		// No daemon has this prefix in its PATH.
		"tarball", "/opt/csbx",
		func(t *testing.T, m *machine) {
			m.shell(t, "(cd dist && sha256sum -c SHA256SUMS); mkdir /opt/csbx; tar -xf dist/csbx-*.tar.gz --strip-components=1 -C /opt/csbx")
		},
		func(t *testing.T, m *machine) { m.shell(t, "rm -r /opt/csbx") },
	}, {
		"clone", "/usr/local",
		func(t *testing.T, m *machine) { m.inClone(t, "install") },
		func(t *testing.T, m *machine) { m.inClone(t, "uninstall") },
	}} {
		t.Run(way.name, func(t *testing.T) {
			m := newMachine(t, "sid")
			way.install(t, m)
			m.hideCheckout(t)
			runtime := way.prefix + "/bin/csbx-runtime"
			hello := "hello from " + guestKernel(t, m, runtime)
			wantIn(t, m.Must(t, "cat", way.prefix+"/share/doc/csbx/NOTICES"),
				"Linux 6.", "source glibc=", "source libseccomp=", "Go module github.com/opencontainers/runc v", "GNU GENERAL PUBLIC LICENSE")

			m.StartContainerd(t, "")
			m.StartDocker(t, daemonJSON)
			// The command that it prints is all that the running daemon needs.
			output := m.register(t, runtime)
			m.shell(t, output[strings.LastIndexByte(output, '\n')+1:])
			daemon.Eventually(t, "Docker to know csbx", func() bool {
				return strings.Contains(m.Must(t, "docker", "info", "--format", "{{.Runtimes}}"), "csbx-c-debug")
			})

			wantIn(t, m.shell(t, fmt.Sprintf("cd project && %s do -- sh -c '%s'", runtime, compileAndRun)), hello)
			m.Must(t, "sh", "-c", `tar -cC "$0" --exclude usr/share --exclude 'cc1plus' --exclude lto1 . | docker import - gcc`, daemon.Cached(t, "roots/gcc-bookworm"))
			wantIn(t, m.shell(t, fmt.Sprintf(`docker run --rm --runtime csbx-c-build -v "$PWD/project:/src" -w /src gcc sh -c '%s'`, compileAndRun)), hello)
			if way.name == "deb" {
				wantIn(t, m.shell(t, "docker run --rm --runtime csbx gcc uname -r"), strings.TrimPrefix(hello, "hello from "))
				testCheck(t, m)
			}

			m.shell(t, runtime+" install --undo")
			m.shell(t, "cmp /etc/docker/daemon.json /etc/docker/daemon.json.csbx-backup")
			way.uninstall(t, m)
			if left := m.Must(t, "find", ".host/usr/upper", ".host/opt/upper", "-path", "*csbx*", "-not", "-type", "c"); left != "" {
				t.Errorf("left behind:\n%s", left)
			}
		})
	}
}

func testCheck(t *testing.T, m *machine) {
	t.Helper()
	var summary struct {
		OK     bool
		Checks []struct{ Name, Status, Detail, Remedy string }
	}
	if err := json.Unmarshal([]byte(m.shell(t, "csbx-runtime check --json")), &summary); err != nil || !summary.OK {
		t.Fatalf("check: %+v, %v", summary, err)
	}
	var lines []string
	for _, c := range summary.Checks {
		lines = append(lines, fmt.Sprint(c.Name, " ", c.Status))
	}
	for _, want := range []string{"guest files ok", "tun ok", "nftables ok", "docker ok", "docker build warn", "containerd ok"} {
		if !slices.Contains(lines, want) {
			t.Errorf("no %q in %q", want, lines)
		}
	}
	if !slices.Contains(lines, "kvm ok") && !slices.Contains(lines, "boot ok") {
		t.Errorf("no boot in %q", lines)
	}
	broken := m.Run(t, "", "env", "CSBX_KERNEL=/bin/sh", "csbx-runtime", "check")
	if wantIn(t, broken.Stdout, "fail  guest files"); broken.Code != 1 {
		t.Errorf("with a wrong kernel, check exits %d", broken.Code)
	}
}

// The engines themselves judge what install has written.
func TestEnginesAcceptTheConfiguration(t *testing.T) {
	for _, suite := range []string{"bookworm", "sid"} {
		t.Run(suite, func(t *testing.T) {
			m := newMachine(t, suite)
			root := daemon.Cached(t, "engines/"+suite)
			m.shell(t, "dpkg -i dist/csbx_*.deb")
			for _, original := range []string{"true", "cp " + root + "/etc/containerd/config.toml .", "containerd config default >config.toml"} {
				m.shell(t, "rm -rf /etc/containerd; mkdir /etc/containerd; cd /etc/containerd; "+original)
				m.register(t, "csbx-runtime")
				wantIn(t, m.Must(t, "containerd", "config", "dump"), "io.containerd.csbx-c-debug.v2", "runtimes.runc]", "io.csbx.*")
			}
			if suite != "bookworm" {
				return
			}
			m.LinkLibraries(t, suite)
			m.ConfigurePodman(t, suite, "")
			m.StartContainerd(t, "")
			m.StartDocker(t, m.Must(t, "cat", "/etc/docker/daemon.json"))
			for _, client := range []string{"podman", "docker"} {
				m.Must(t, "sh", "-c", `tar -cC "$0" . | "$1" import - localhost/box`, daemon.Cached(t, "roots/busybox"), client)
				// Only a container under a profile has the launcher.
				wantIn(t, m.shell(t, client+" run --rm --network none --runtime csbx-c-build localhost/box /.csbx/run /bin/uname -r"), guestKernel(t, m, "csbx-runtime"))
			}
		})
	}
}
