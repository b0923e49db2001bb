package guides

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/manual"
)

// noSystemd is the reason for not calling systemctl.
const noSystemd = "systemd changes settings of the whole kernel, so only test/systemd starts it, in the lab host"

// reload does what Docker's unit does, and waits until the daemon knows csbx.
var reload = manual.Exception{
	Text: "sudo systemctl reload docker", Reason: noSystemd,
	Instead: `sudo kill -HUP $(cat /run/docker.pid); timeout 60 sh -c 'until docker info | grep -q csbx-c-build; do sleep 0.2; done'`,
}

// preinstalled drops the command with which a Dockerfile installs packages.
func preinstalled(command string) manual.Exception {
	return manual.Exception{Text: command, Instead: "true", Reason: "the workstation has no network, so the base image has those packages"}
}

// machine is a workstation with Docker running, and a stand-in for github.com.
type machine struct {
	*daemon.Workstation
	dockerd *daemon.Daemon
	github  string
}

func newMachine(t *testing.T) *machine {
	t.Helper()
	if fixture.InLab() {
		t.Skip("the pages' time limits are too short for nested emulation")
	}
	m := &machine{Workstation: daemon.NewWorkstation(t, "sid")}
	m.github = m.StartSite(t, "github.com")
	m.Lend(t, "/opt/sid/usr/libexec/docker/cli-plugins", "/usr/local/lib/docker/cli-plugins")
	m.StartContainerd(t, "")
	m.dockerd = m.StartDocker(t, "{}\n")
	return m
}

// install does in short what the guide to installing does, and starts on a page.
func (m *machine) install(t *testing.T, g manual.Guide) *manual.Reader {
	t.Helper()
	m.Must(t, "sh", "-ec", `cp -d "$0"/csbx-runtime "$0"/containerd-shim-* /usr/local/bin; cp -rT "$0"/guest /usr/local/lib/csbx
		csbx-runtime install --vmm "$1"`, daemon.Bin(t, "."), os.Getenv("CSBX_VMM"))
	r := g.Open(t, m.AsUser)
	r.Run(reload.Instead)
	return r
}

// publish puts a directory, less what git ignores there, on the stand-in for github.com.
func (m *machine) publish(t *testing.T, dir, repository, tag string) {
	t.Helper()
	m.Must(t, "sh", "-ec", `git init -q --bare "$1"; export GIT_DIR="$1"
		git --work-tree "$0" add -A
		git --work-tree "$0" -c user.name=test -c user.email=test@localhost commit -qm "$2"
		git tag "$2"; git repack -adq; git update-server-info`, dir, filepath.Join(m.github, repository), tag)
}

func (m *machine) publishZlib(t *testing.T) {
	t.Helper()
	m.publish(t, daemon.Cached(t, "src/zlib"), "madler/zlib", "v1.2.13")
}

// pulled gives Docker an image of a root in the cache, so that it needs no registry. The
// further arguments are tar's.
func (m *machine) pulled(t *testing.T, name, root string, more ...string) {
	t.Helper()
	const script = `name=$0 root=$1; shift; tar -c --exclude ./var/lib --exclude ./var/cache --exclude 'perl*' --exclude lto1 \
		--exclude '*lto-dump*' --exclude cc1plus -C "$root" "$@" . | docker import - "$name"`
	m.Must(t, append([]string{"bash", "-o", "pipefail", "-c", script, name, daemon.Cached(t, "roots/"+root)}, more...)...)
}

func (m *machine) pulledGCC(t *testing.T) {
	t.Helper()
	m.pulled(t, "gcc", "gcc-bookworm", "--exclude", "./usr/share", "--exclude", "lib*san*")
}

// long skips a test, or the rest of one, unless `make test-guides` has fetched what it needs.
func long(t *testing.T) {
	t.Helper()
	if os.Getenv("CSBX_TEST_SUITES") == "" {
		t.Skip("what is left takes minutes: run make test-guides")
	}
}

// harness returns the virtual environment that has a package of PyPI.
func harness(t *testing.T, name string) string {
	t.Helper()
	dir := fixture.Suite(name)
	if dir == "" {
		t.Fatalf("make has not installed %s", name)
	}
	return dir
}
