package setup

import (
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/csbx/csbx/pkg/internal/engine"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker/release"
)

const (
	dockerFile     = "etc/docker/daemon.json"
	containerdFile = "etc/containerd/config.toml"
	settingsFile   = "etc/csbx/config.toml"
)

// files maps paths below a root to their text.
type files map[string]string

// fakeHost is a folder with stand-ins for the engines, and a loopback server
// in the place of Firecracker's releases.
type fakeHost struct {
	*testing.T
	engine.Host
	server   *httptest.Server
	requests atomic.Int32
}

func newHost(t *testing.T, dockerVersion, binDir string, etc files) *fakeHost {
	root := t.TempDir()
	h := &fakeHost{T: t, Host: engine.Host{Root: root, Path: []string{root + "/engines"}, BinDir: binDir}}
	h.server = httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { h.requests.Add(1) }))
	t.Cleanup(h.server.Close)
	h.write(files{
		"engines/dockerd": "#!/bin/sh\necho Docker version " + dockerVersion + ", build 1", "engines/containerd": "", "engines/podman": "",
		settingsFile: "firecracker_dir = '" + root + "/firecracker'\n",
	})
	h.moveTo(binDir)
	h.write(etc)
	return h
}

func (h *fakeHost) moveTo(binDir string) {
	h.BinDir = binDir
	for _, name := range []string{"", "-c-build", "-c-run", "-c-debug"} {
		h.write(files{binDir + "/containerd-shim-csbx" + name + "-v2": ""})
	}
}

func (h *fakeHost) write(all files) {
	for name, text := range all {
		path := filepath.Join(h.Root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			h.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
			h.Fatal(err)
		}
	}
}

func (h *fakeHost) read() files {
	all, root := files{}, os.DirFS(h.Root)
	if err := fs.WalkDir(root, "etc", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			var text []byte
			text, err = fs.ReadFile(root, path)
			all[path] = string(text)
		}
		return err
	}); err != nil {
		h.Fatal(err)
	}
	return all
}

// install returns what is printed, followed by the error.
func (h *fakeHost) install(options InstallOptions) string {
	var output strings.Builder
	options.Output = &output
	i := installer{InstallOptions: options, host: h.Host, release: release.Release{URL: h.server.URL, SHA256: "pinned"}}
	if err := i.run(h.Context()); err != nil {
		return output.String() + "ERROR " + err.Error()
	}
	return output.String()
}

func (h *fakeHost) want(text string, parts ...string) {
	h.Helper()
	for _, part := range parts {
		if unwanted, negated := strings.CutPrefix(part, "!"); strings.Contains(text, unwanted) == negated {
			h.Errorf("want %q in:\n%s", part, text)
		}
	}
}

func (h *fakeHost) wantFiles(when string, want files) {
	h.Helper()
	if got := h.read(); !maps.Equal(got, want) {
		h.Errorf("%s, the files are\n%q, not\n%q", when, got, want)
	}
}

func TestInstallAndUndo(t *testing.T) {
	for name, etc := range map[string]files{
		"no files": {},
		"the operator's files": {
			dockerFile:     "{\n\t\"runtimes\": {\n\t\t\"runsc\": {\"path\": \"/bin/runsc\"}\n\t},\n\t\"debug\": true\n}\n",
			containerdFile: "# Ours.\nversion = 2\n[debug]\nlevel = 'info'\n",
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, "28.5.2+dfsg1", "/usr/bin", etc)
			before := h.read()
			h.want(h.install(InstallOptions{DryRun: true}), "docker: would", `"csbx-c-run": {"runtimeType":"io.containerd.csbx-c-run.v2"}`, "!ERROR")
			h.wantFiles("after a dry run", before)

			h.want(h.install(InstallOptions{}), "kill -HUP", "containerd restart", "!ERROR")
			after := h.read()
			h.want(after[containerdFile], "version = 2\n", `[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.csbx-c-debug]`, "runtimes.runc]", "!runtime_path")
			h.want(after["etc/containers/containers.conf.d/50-csbx.conf"], `csbx = ["/usr/bin/csbx-runtime"]`, `csbx-c-run = ["/etc/csbx/podman/csbx-c-run"]`)
			h.want(after["etc/csbx/podman/csbx-c-run"], `exec '/usr/bin/csbx-runtime' --profile c-run "$@"`)
			h.want(after[settingsFile], "!vmm")

			h.want(h.install(InstallOptions{}), "docker: nothing to change", "!restart", "!ERROR")
			h.wantFiles("after a second run", after)

			for path, text := range etc {
				before[path+".csbx-backup"] = text
			}
			for range 2 {
				h.want(h.install(InstallOptions{Undo: true}), "!ERROR")
				h.wantFiles("after undo", before)
			}
		})
	}
}

func TestEachEngineGetsWhatItCanUse(t *testing.T) {
	h := newHost(t, "20.10.24", "/opt/csbx/bin", files{containerdFile: "version = 3\n", "run/systemd/system/x": ""})
	h.want(h.install(InstallOptions{}), "systemctl reload docker", "!ERROR")
	h.want(h.read()[dockerFile], `{"path":"/opt/csbx/bin/csbx-runtime","runtimeArgs":["--profile","c-run"]}`)
	h.want(h.read()[containerdFile], `"io.containerd.cri.v1.runtime"`, `runtime_path = "/opt/csbx/bin/containerd-shim-csbx-v2"`, "!runc")

	h.write(files{"engines/dockerd": "#!/bin/sh\necho Docker version 26.1.5"})
	h.moveTo("/srv/bin")
	h.want(h.install(InstallOptions{}), "!ERROR")
	h.want(h.read()[dockerFile], `{"runtimeType":"/srv/bin/containerd-shim-csbx-c-run-v2"}`, "!/opt")

	h = newHost(t, "28.0.0", "/usr/bin", files{containerdFile: `disabled_plugins = ["cri"]`})
	h.want(h.install(InstallOptions{}), "CRI is off", "containerd: nothing to change")
	h.BinDir = "/elsewhere"
	h.want(h.install(InstallOptions{}), "ERROR docker: /elsewhere/containerd-shim-csbx-v2 is missing")
}

func TestTheOperatorsEntriesStay(t *testing.T) {
	const own = `"csbx": {"runtimeType": "io.containerd.csbx.v2", "options": {"ConfigPath": "/ci.toml"}}`
	h := newHost(t, "28.0.0", "/usr/bin", files{
		dockerFile:     `{"runtimes": {` + own + `}}`,
		containerdFile: "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.csbx]\nruntime_type = 'mine'\n",
	})
	h.want(h.install(InstallOptions{}), "docker: the runtime csbx is not as", "containerd: the runtime csbx is not as", "!ERROR")
	h.want(h.read()[dockerFile], own, "csbx-c-run")
	h.install(InstallOptions{Undo: true})
	h.want(h.read()[dockerFile]+h.read()[containerdFile], own, "'mine'", "!csbx-c-run")
}

func TestUndoKeepsADefaultRuntime(t *testing.T) {
	h := newHost(t, "28.0.0", "/usr/bin", files{
		dockerFile:     `{"default-runtime": "csbx"}`,
		containerdFile: "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd]\ndefault_runtime_name = 'csbx'\n",
	})
	h.install(InstallOptions{})
	h.want(h.install(InstallOptions{Undo: true}), "daemon.json:1:2: the default runtime is csbx", "config.toml:3:1: the default runtime is csbx")
	h.want(h.read()[dockerFile], "io.containerd.csbx.v2")
	h.want(h.read()[containerdFile], "io.containerd.csbx.v2")
}

func TestABrokenFileIsUntouched(t *testing.T) {
	for _, test := range [][3]string{
		{dockerFile, "{\n\"debug\": true,\n}", "daemon.json:3:1: "},
		{dockerFile, `{"runtimes": []}`, "daemon.json:1:14: expected an object"},
		{dockerFile, "\xff\xfe{\x00}\x00", "save it as UTF-8"},
		{containerdFile, `version = "2"`, "config.toml:1:1: the version is not a number"},
		{containerdFile, "version = 2\n[plugins\n", "config.toml:2:9: "},
	} {
		path, text := test[0], test[1]
		h := newHost(t, "28.0.0", "/usr/bin", files{path: text})
		h.want(h.install(InstallOptions{}), "ERROR", test[2], "podman: created")
		if got := h.read(); got[path] != text || got[path+".csbx-backup"] != "" {
			t.Errorf("%q became %q", text, got[path])
		}
	}
}

func TestEmulationOnlyWhenTold(t *testing.T) {
	t.Setenv("CSBX_VMM", "qemu")
	h := newHost(t, "28.0.0", "/usr/bin", nil)
	h.want(h.install(InstallOptions{}), "install --download", "!qemu")
	h.want(h.install(InstallOptions{VMM: "kvm"}), `ERROR unknown VMM "kvm"`)
	h.want(h.read()[settingsFile], "!vmm")
	h.want(h.install(InstallOptions{VMM: "qemu"}), "not a security boundary", "!ERROR")
	h.install(InstallOptions{})
	h.want(h.read()[settingsFile], "firecracker_dir", `vmm = "qemu"`)
	h.install(InstallOptions{Undo: true})
	h.want(h.read()[settingsFile], "firecracker_dir", "!vmm")

	h.write(files{settingsFile: "vmm = 'firecracker'"})
	h.want(h.install(InstallOptions{VMM: "qemu"}), "config.toml:1:1: you have set vmm")
}

func TestDownloadNeedsConsent(t *testing.T) {
	h := newHost(t, "28.0.0", "/usr/bin", nil)
	yes, no := func(string) bool { return true }, func(string) bool { return false }
	h.install(InstallOptions{Confirm: no})
	h.want(h.install(InstallOptions{Confirm: yes, DryRun: true}), "would offer to download")
	if h.requests.Load() != 0 {
		t.Fatal("it downloaded without consent")
	}
	h.want(h.install(InstallOptions{Confirm: yes}), "ERROR", "not pinned; nothing was installed")
	h.write(files{"firecracker/firecracker": "#!/bin/sh\necho Firecracker v1.16.1", "firecracker/jailer": "#!/bin/sh\necho Jailer v1.16.1"})
	h.want(h.install(InstallOptions{Confirm: yes}), "firecracker: found", "!ERROR")
	if n := h.requests.Load(); n != 1 {
		t.Errorf("%d requests, want 1", n)
	}
}

func TestCheckEngines(t *testing.T) {
	h := newHost(t, "28.0.0", "/usr/bin", nil)
	statuses := func() (all string) {
		for _, result := range checkEngines(h.Host) {
			all += result.Name + "=" + string(result.Status) + " "
		}
		return all
	}
	h.want(statuses(), "docker=warn", "docker build=warn", "containerd=warn", "podman=warn")
	h.install(InstallOptions{})
	h.want(statuses(), "docker=ok", "docker build=warn", "containerd=ok", "podman=ok")

	const setting = "DOCKER_BUILDKIT_RUNC_COMMAND=/usr/bin/csbx-runtime"
	h.write(files{"etc/systemd/system/docker.service.d/csbx.conf": "[Service]\nEnvironment=" + setting + "\n"})
	h.want(statuses(), "docker build=ok")
	// A daemon that started before the drop-in was written.
	h.write(files{"run/docker.pid": "7", "proc/7/environ": "PATH=/bin\x00"})
	h.want(statuses(), "docker build=warn")
	h.write(files{"proc/7/environ": "PATH=/bin\x00" + setting + "\x00", dockerFile: "{"})
	h.want(statuses(), "docker build=ok", "docker=fail")
}
