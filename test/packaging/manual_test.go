package packaging

import (
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	enginesPage  = "docs/reference/engines.md"
	profilesPage = "docs/reference/profiles.md"
	installTar   = "sudo tar -xf dist/csbx-*.tar.gz --strip-components=1 -C /usr/local"
)

// kernelImage prints the release of the kernel that it runs on.
var kernelImage = daemon.Image{Name: "localhost/box:latest", Root: "busybox", Cmd: []string{"uname", "-r"}}

// block returns a page's nth fenced block in a language, counting from 0.
func (m *machine) block(t *testing.T, page, language string, n int) string {
	t.Helper()
	blocks := fixture.CodeBlocks(t, filepath.Join(m.checkout, page), language)
	if n >= len(blocks) {
		t.Fatalf("%s has only %d blocks of %s", page, len(blocks), language)
	}
	return blocks[n]
}

// setUp installs csbx as the manual says, and returns what install has printed.
func (m *machine) setUp(t *testing.T) string {
	t.Helper()
	m.follow(t, installPage, installTar)
	m.hideCheckout(t)
	return m.register(t, "csbx-runtime")
}

// TestManual runs the reference's examples; test/guides runs the guides. The pages share
// one machine, so the order matters: the last ones change it.
func TestManual(t *testing.T) {
	m := newMachine(t, "sid", "nerdctl")
	m.StartContainerd(t, "")
	m.StartDocker(t, daemonJSON)
	m.reloadDocker(t, m.setUp(t))
	m.importGCC(t)
	m.Must(t, "ctr", "images", "import", kernelImage.Save(t))
	kernel := m.guestKernel(t, "csbx-runtime")
	hello := "hello from " + kernel

	t.Run("install", func(t *testing.T) {
		m.WriteFile(t, m.Dir+"/project/.zshrc", m.quote(t, installPage, "source <(csbx-runtime completion zsh)"))
		wantIn(t, m.shell(t, `zsh -ic 'echo $_comps[csbx-runtime]'`), "_csbx_runtime")
	})
	t.Run("engines", func(t *testing.T) {
		m.Must(t, "sh", "-c", "mkdir -p /opt/cni; ln -s /opt/sid/usr/lib/cni /opt/cni/bin; ctr images export - $0 | docker load", kernelImage.Name)
		for _, command := range []string{
			"docker run --runtime csbx IMAGE",
			"sudo ctr run --rm --runtime io.containerd.csbx.v2 IMAGE ID",
			"sudo nerdctl run --rm --runtime io.containerd.csbx.v2 IMAGE",
			"sudo nerdctl run --rm --runtime io.containerd.csbx-c-build.v2 IMAGE",
		} {
			wantIn(t, m.follow(t, enginesPage, command, "IMAGE", kernelImage.Name, "ID", "job"), kernel)
		}
	})
	t.Run("profiles", func(t *testing.T) { followProfiles(t, m, hello) })
	t.Run("networking", func(t *testing.T) {
		m.Must(t, "cp", "-a", daemon.Cached(t, "roots/busybox"), "project/rootfs")
		m.shell(t, `csbx-runtime spec; sed -i 's/"terminal": true/"terminal": false/; s/"sh"/"sh", "-c", "nslookup example.net || true"/' config.json`)
		m.shell(t, m.block(t, "docs/reference/networking.md", "sh", 0))
		wantIn(t, m.shell(t, "sudo csbx-runtime report job"), "denied-name", "example.net")
	})
	t.Run("configuration", func(t *testing.T) {
		const page = "docs/reference/configuration.md"
		wantIn(t, m.follow(t, page, "docker run --rm --runtime csbx --annotation io.csbx.profile=c-build gcc gcc --version"), "Free Software")
		m.WriteFile(t, "/etc/csbx/config.toml", m.block(t, page, "toml", 0)+m.Must(t, "cat", "/etc/csbx/config.toml"))
		m.follow(t, page, "sudo csbx-runtime check")
		wantIn(t, m.shell(t, "docker run --rm --runtime csbx gcc /.csbx/run /bin/uname -r"), kernel)
	})
}

func followProfiles(t *testing.T, m *machine, hello string) {
	m.shell(t, "mkdir x; cp hello.c x/x.c")
	fixture.Expect(t, "what the two commands print", m.shell(t, "cd x\n"+m.block(t, profilesPage, "sh", 0)), hello+"\n"+hello)
	wantIn(t, m.follow(t, profilesPage, "csbx-runtime profile show NAME", "NAME", "c-run"), "256MiB")
	m.WriteFile(t, m.Dir+"/project/own.toml", m.block(t, profilesPage, "toml", 0)+m.block(t, profilesPage, "toml", 1))
	wantIn(t, m.follow(t, profilesPage, "csbx-runtime profile show FILE", "FILE", "own.toml"), "512MiB")
	// runc runs this one.
	wantIn(t, m.follow(t, profilesPage, m.block(t, profilesPage, "sh", 1), "…", `gcc sh -c 'gcc --version; unshare -U true; echo status $?'`),
		"Free Software", "status 159")
}

func TestManualOnPodman(t *testing.T) {
	m := newMachine(t, "bookworm")
	m.LinkLibraries(t, "bookworm")
	m.ConfigurePodman(t, "bookworm", "")
	m.setUp(t)
	m.Must(t, "podman", "load", "-i", kernelImage.Save(t))
	wantIn(t, m.follow(t, enginesPage, "sudo podman --runtime csbx run IMAGE", "IMAGE", kernelImage.Name), m.guestKernel(t, "csbx-runtime"))
	m.shell(t, "sudo podman --runtime csbx run -d --name job "+kernelImage.Name+" sleep 1d")
	wantIn(t, m.follow(t, "docs/reference/runc-differences.md", "podman top ID -ef", "podman", "sudo podman", "ID", "job"), "sleep 1d")
	m.Must(t, "podman", "rm", "--force", "--time", "0", "job")
}
