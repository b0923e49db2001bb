package packaging

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	installPage   = "docs/reference/install.md"
	installDeb    = "sudo apt-get install ./dist/csbx_*.deb"
	compileAndRun = "gcc -o /tmp/hello hello.c && /.csbx/run /tmp/hello"
	daemonJSON    = "{\n    \"log-level\": \"info\"\n}\n"
)

func TestInstall(t *testing.T) {
	for _, way := range []struct {
		name, prefix       string
		install, uninstall func(*testing.T, *machine)
	}{{
		"deb", "/usr",
		func(t *testing.T, m *machine) {
			m.follow(t, installPage, installDeb)
			m.shell(t, "dpkg --verify csbx")
		},
		func(t *testing.T, m *machine) { m.follow(t, installPage, "sudo apt-get remove csbx") },
	}, {
		// No daemon has this prefix in its PATH.
		"tarball", "/opt/csbx",
		func(t *testing.T, m *machine) {
			m.shell(t, "cd dist; sha256sum -c SHA256SUMS; sudo mkdir /opt/csbx; sudo tar -xf csbx-*.tar.gz --strip-components=1 -C /opt/csbx")
		},
		func(t *testing.T, m *machine) { m.shell(t, "sudo rm -r /opt/csbx") },
	}, {
		"clone", "/usr/local",
		func(t *testing.T, m *machine) { m.inClone(t, "sudo make install") },
		func(t *testing.T, m *machine) { m.inClone(t, "sudo make uninstall") },
	}} {
		t.Run(way.name, func(t *testing.T) {
			m := newMachine(t, "sid")
			way.install(t, m)
			m.hideCheckout(t)
			runtime := way.prefix + "/bin/csbx-runtime"
			hello := "hello from " + m.guestKernel(t, runtime)
			wantIn(t, m.Must(t, "cat", way.prefix+"/share/doc/csbx/NOTICES"),
				"Linux 6.", "source glibc=", "source libseccomp=", "Go module github.com/opencontainers/runc v", "GNU GENERAL PUBLIC LICENSE")

			m.StartContainerd(t, "")
			m.StartDocker(t, daemonJSON)
			m.reloadDocker(t, m.register(t, runtime))

			m.shell(t, "mkdir src; mv hello.c src")
			wantIn(t, m.shell(t, fmt.Sprintf("cd src; sudo %s do -- sh -c '%s'", runtime, compileAndRun)), hello)
			m.importGCC(t)
			wantIn(t, m.shell(t, fmt.Sprintf(`docker run --rm --runtime csbx-c-build -v "$PWD/src:/src" -w /src gcc sh -c '%s'`, compileAndRun)), hello)
			if way.name == "deb" {
				testCheck(t, m)
			}

			m.shell(t, "sudo "+runtime+" install --undo")
			m.shell(t, "cmp /etc/docker/daemon.json /etc/docker/daemon.json.csbx-backup")
			way.uninstall(t, m)
			fixture.Expect(t, "what is left", m.Must(t, "find", ".host/usr/upper", ".host/opt/upper", "-path", "*csbx*", "-not", "-type", "c"), "")
		})
	}
}

func testCheck(t *testing.T, m *machine) {
	t.Helper()
	var summary struct {
		OK     bool
		Checks []struct{ Name, Status, Detail, Remedy string }
	}
	if err := json.Unmarshal([]byte(m.shell(t, "sudo csbx-runtime check --json")), &summary); err != nil || !summary.OK {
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
	broken := m.try(t, "sudo env CSBX_KERNEL=/bin/sh csbx-runtime check")
	if wantIn(t, broken.Stdout, "fail  guest files"); broken.Status != 1 {
		t.Errorf("with a wrong kernel, check exits %d", broken.Status)
	}
}

// The engines themselves judge what install has written.
func TestEnginesAcceptTheConfiguration(t *testing.T) {
	for _, suite := range []string{"bookworm", "sid"} {
		t.Run(suite, func(t *testing.T) {
			m := newMachine(t, suite)
			m.shell(t, installDeb)
			for _, original := range []string{"true", "cp /opt/" + suite + "/etc/containerd/config.toml .", "containerd config default >config.toml"} {
				m.Must(t, "sh", "-ec", "rm -rf /etc/containerd; mkdir /etc/containerd; cd /etc/containerd; "+original)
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
				output := m.shell(t, "sudo "+client+" run --rm --network none --runtime csbx-c-build localhost/box /.csbx/run /bin/uname -r")
				wantIn(t, output, m.guestKernel(t, "csbx-runtime"))
			}
		})
	}
}
