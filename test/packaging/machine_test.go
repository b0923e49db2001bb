// Package packaging installs csbx and follows its manual as a new user would, on
// a host whose /usr and /etc are throw-away overlays. `make test-package` runs it.
package packaging

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

const helloSource = `#include <stdio.h>
#include <sys/utsname.h>
int main(void) { struct utsname u; uname(&u); printf("hello from %s\n", u.release); }
`

// machine is a workstation whose user has the packages and hello.c.
type machine struct {
	*daemon.Workstation
	checkout string
}

// distDir returns the directory of the packages.
func distDir(t *testing.T) string {
	t.Helper()
	dist := os.Getenv("CSBX_TEST_DIST")
	if dist == "" {
		t.Skip("this test needs the packages: run it through `make test-package`")
	}
	return dist
}

// newMachine installs the named directories of the cache's engines/.
func newMachine(t *testing.T, engines ...string) *machine {
	t.Helper()
	dist := distDir(t)
	m := &machine{daemon.NewWorkstation(t, engines...), filepath.Dir(filepath.Dir(daemon.Bin(t, "csbx-runtime")))}
	m.WriteFile(t, m.Home+"/hello.c", helloSource)
	m.Must(t, "sh", "-ec", `cp -r "$0" project/dist; chown -R reader: project`, dist)
	return m
}

// try runs a script as the user, in project/. It answers yes to a question.
func (m *machine) try(t *testing.T, script string) fixture.Result {
	t.Helper()
	result := m.Run(t, "y\n", "setpriv", "--reuid", "reader", "--regid", "reader", "--init-groups", "--reset-env",
		"bash", "-c", "cd; "+script)
	t.Logf("$ %s\n%.3000s%.3000s", script, result.Stdout, result.Stderr)
	return result
}

// shell is try for a script that has to succeed. It returns the trimmed output.
func (m *machine) shell(t *testing.T, script string) string {
	t.Helper()
	result := m.try(t, "set -euo pipefail; "+script)
	if result.Status != 0 {
		t.Fatalf("exit code %d", result.Status)
	}
	return strings.TrimSpace(result.Stdout)
}

// quote returns a text after checking that a page of the manual has it.
func (m *machine) quote(t *testing.T, page, text string) string {
	t.Helper()
	if !strings.Contains(fixture.ReadFile(t, filepath.Join(m.checkout, page)), text) {
		t.Fatalf("%s does not say %q", page, text)
	}
	return text
}

// follow runs a command that a page has, with its placeholders filled from
// pairs of old and new text.
func (m *machine) follow(t *testing.T, page, command string, placeholders ...string) string {
	t.Helper()
	return m.shell(t, strings.NewReplacer(placeholders...).Replace(m.quote(t, page, command)))
}

func (m *machine) hideCheckout(t *testing.T) {
	t.Helper()
	for _, name := range []string{"bin", "cmd", "guest", "pkg", "profiles", "test"} {
		m.Must(t, "mount", "-t", "tmpfs", "-o", "ro", "gone", filepath.Join(m.checkout, name))
	}
	m.Must(t, "mount", "-t", "tmpfs", "-o", "ro", "gone", daemon.Cached(t, "kernel"))
}

// inClone follows a command of the manual in a new clone, and removes the clone.
// With no network here, what sudo runs is lent the caller's caches.
func (m *machine) inClone(t *testing.T, command string) {
	t.Helper()
	output, err := exec.Command("go", "env", "GOROOT", "GOCACHE", "GOMODCACHE").Output()
	fixture.Check(t, err)
	goEnv := strings.Split(string(output), "\n")
	m.WriteFile(t, "/etc/caches", fmt.Sprintf("GOCACHE=%s\nGOMODCACHE=%s\nGOPROXY=off\nCACHE=%s\n", goEnv[1], goEnv[2], daemon.Cached(t, ".")))
	m.WriteFile(t, "/etc/sudoers.d/caches", "Defaults env_file=/etc/caches\n")
	m.Must(t, "sh", "-ec", `
		ln -sf "$1/bin/go" /usr/bin/go
		git config --global safe.directory '*'
		git clone -q "file://$0" project/csbx
		chown -R reader: project/csbx`, m.checkout, goEnv[0])
	m.shell(t, "cd csbx; "+m.quote(t, installPage, command))
	m.Must(t, "rm", "-r", "project/csbx")
}

// register runs install twice, and returns what the first run printed.
func (m *machine) register(t *testing.T, runtime string) string {
	t.Helper()
	command := "sudo " + runtime + " install --vmm " + os.Getenv("CSBX_VMM")
	output := m.shell(t, command)
	if again := m.shell(t, command); strings.Contains(again, "changed") || strings.Contains(again, "created") {
		t.Errorf("a second run changed something")
	}
	return output
}

// reloadDocker runs the last command that install has printed, which must be
// all that a running daemon needs.
func (m *machine) reloadDocker(t *testing.T, printed string) {
	t.Helper()
	m.Must(t, "sh", "-c", printed[strings.LastIndexByte(printed, '\n')+1:])
	daemon.Eventually(t, "Docker to know csbx", func() bool {
		return strings.Contains(m.Must(t, "docker", "info", "--format", "{{.Runtimes}}"), "csbx-c-debug")
	})
}

func (m *machine) importGCC(t *testing.T) {
	t.Helper()
	m.Must(t, "sh", "-c", `tar -cC "$0" --exclude usr/share --exclude cc1plus --exclude lto1 . | docker import - gcc`, daemon.Cached(t, "roots/gcc-bookworm"))
}

func (m *machine) guestKernel(t *testing.T, runtime string) string {
	t.Helper()
	_, release, _ := strings.Cut(m.Must(t, runtime, "--version"), "guest kernel: ")
	if !strings.HasPrefix(release, "6.") || release == m.Must(t, "uname", "-r") {
		t.Fatalf("the guest's kernel is %q, which cannot be told from the host's", release)
	}
	return release
}

func wantIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%.3000s", part, text)
		}
	}
}
