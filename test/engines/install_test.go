package engines

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// TestInstallDefault lets Docker judge what install has written. The host has no
// systemd, so the test starts dockerd with the drop-in's variable itself.
func TestInstallDefault(t *testing.T) {
	if fixture.InLab() {
		t.Skip("test/systemd starts Docker from its unit")
	}
	const dropIn = "/etc/systemd/system/docker.service.d/csbx.conf"
	i := &installation{engine: engines[0], csbx: true, host: newHost(t, "sid"), loaded: map[string]bool{}}
	h := i.host
	h.WriteFile(t, h.Dir+"/.docker/config.json", `{"cliPluginsExtraDirs": ["`+daemon.Cached(t, "engines/sid/usr/libexec/docker/cli-plugins")+`"]}`)
	// With no guest files, check boots nothing.
	checkBuilds := func() string {
		return regexp.MustCompile(`\w+ +docker build`).FindString(h.Run(t, "", "env", "CSBX_KERNEL=/dev/null", "csbx-runtime", "check").Stdout)
	}
	h.StartContainerd(t, "")
	h.Must(t, "csbx-runtime", "install", "--default", "--vmm", os.Getenv("CSBX_VMM"))
	dockerd := h.StartDocker(t, h.Must(t, "cat", "/etc/docker/daemon.json"))
	fixture.Expect(t, "check before a restart", checkBuilds(), "fail  docker build")
	dockerd.Stop(t)
	h.Env = append(h.Env, h.Must(t, "sed", "-n", "s/^Environment=//p", dropIn))
	dockerd.Start(t)
	s := newSession(t, i)
	s.want("check", checkBuilds(), "ok    docker build")
	s.want("the default runtime", s.must("info -f {{.DefaultRuntime}}"), "csbx")

	_, key, err := ed25519.GenerateKey(nil)
	s.check(err)
	encoded, err := x509.MarshalPKCS8PrivateKey(key)
	s.check(err)
	s.write("key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: encoded})))
	forward := fixture.CodeBlocks(t, "../../docs/reference/engines.md", "toml")[0]
	h.WriteFile(t, "/etc/csbx/config.toml", forward+h.Must(t, "cat", "/etc/csbx/config.toml"))
	i.load(t, saveBusybox(t, fixture.Compile(t, "probe", probeSource, "-lsqlite3", "-lm")))
	s.write("Dockerfile", "FROM "+busybox+` AS step
RUN --mount=type=ssh uname -r >/kernel && probe keys $SSH_AUTH_SOCK >/keys
FROM scratch
COPY --from=step /kernel /keys /
`)
	s.must("build --ssh default="+s.path("key"), "--output", s.path("out"), s.dir)
	_, guest, _ := strings.Cut(h.Must(t, "csbx-runtime", "--version"), "guest kernel: ")
	s.want("the step's kernel", s.read("out/kernel"), guest)
	s.want("the agent's answer", s.read("out/keys"), "1 keys")

	h.Must(t, "csbx-runtime", "install", "--undo")
	s.want("what is left", h.Run(t, "", "grep", "-rs", "csbx", "/etc/docker/daemon.json", dropIn).Stdout, "")
}
