package guides

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/manual"
)

var (
	readme = register(manual.Guide{Path: "README.md", Terse: true, Exceptions: append(
		unlessOnKVM(manual.Exception{Text: "csbx-runtime install ", Instead: "csbx-runtime install --vmm qemu ", Reason: "its comment says so"}),
		reload,
		manual.Exception{Text: "make test ", Instead: "make -n test >/dev/null ", Reason: "it would run these tests"},
	)})
	try     = register(manual.Guide{Path: "docs/guides/try.md"})
	install = register(manual.Guide{Path: "docs/guides/install.md", Exceptions: []manual.Exception{reload}})
)

func unlessOnKVM(e manual.Exception) []manual.Exception {
	if fixture.OnFirecracker() {
		return nil
	}
	return []manual.Exception{e}
}

// newBuilder returns a machine whose user has a clone of the checkout. With no network
// there, the user has Go's caches and the guest's kernel already.
func newBuilder(t *testing.T) *machine {
	t.Helper()
	long(t)
	m := newMachine(t)
	m.pulledGCC(t)
	source, err := filepath.Abs(checkout)
	fixture.Check(t, err)
	m.publish(t, source, "csbx", "latest")
	m.Must(t, "git", "clone", "-q", m.github+"/csbx", m.Home+"/csbx")
	output, err := exec.Command("go", "env", "GOROOT", "GOMODCACHE", "GOCACHE").Output()
	fixture.Check(t, err)
	goDirs := strings.Split(string(output), "\n")
	m.Must(t, "sh", "-ec", `mkdir -p "$1/.cache/go-build" "$1/.cache/csbx" .host/go/upper .host/go/work; chown -R reader: "$1"
		mount -t overlay -o "lowerdir=$0,upperdir=$PWD/.host/go/upper,workdir=$PWD/.host/go/work" overlay "$1/.cache/go-build"
		chown reader: "$1/.cache/go-build" "$1"/.cache/go-build/*
		ln -sf /opt/go/bin/go /usr/local/bin/go`, goDirs[2], m.Home)
	m.Lend(t, goDirs[0], "/opt/go")
	m.Lend(t, goDirs[1], m.Home+"/go/pkg/mod")
	m.Lend(t, daemon.Cached(t, "kernel"), m.Home+"/.cache/csbx/kernel")
	return m
}

// inClone starts on a page, in the user's clone.
func (m *machine) inClone(t *testing.T, g manual.Guide) *manual.Reader {
	t.Helper()
	r := g.Open(t, m.AsUser)
	r.Run("cd csbx")
	return r
}

func TestREADME(t *testing.T) {
	r := newBuilder(t).inClone(t, readme)
	r.UpTo("docker run")
	if printed := r.Next(); !strings.Contains(printed, "Hello from C") || !strings.HasSuffix(printed, "-cloud-amd64\n") {
		t.Error("the program has not run on a guest's kernel")
	}
}

func TestTryAndInstall(t *testing.T) {
	m := newBuilder(t)
	m.inClone(t, try).Finish()

	r := m.inClone(t, install)
	r.UpTo("csbx-runtime check")
	if fixture.OnFirecracker() {
		r.Run("sudo csbx-runtime install --vmm firecracker")
	}
	r.Finish()
}
