package setup

import (
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"text/template"

	"github.com/csbx/csbx/pkg/internal/configedit"
	"github.com/csbx/csbx/pkg/internal/engine"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (h *fakeHost) node(undo bool) nodeInstaller {
	i := &installer{InstallOptions: InstallOptions{Undo: undo, Output: io.Discard}, host: h.Host}
	return nodeInstaller{installer: i, builds: buildStore(h.Root)}
}

func TestK3sTemplates(t *testing.T) {
	const (
		dir    = "etc/containerd/"
		v2, v3 = dir + "config.toml.tmpl", dir + "config-v3.toml.tmpl"
		base   = "{{ template \"base\" . }}\n"
		own    = base + "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.'csbx-c-run']\nruntime_type = 'mine'\n"
	)
	for name, test := range map[string]struct {
		version   string
		templates files
		edited    string
		lacks     string
	}{
		"containerd 2":                   {version: "3", edited: v3},
		"containerd 1.7":                 {version: "2", edited: v2},
		"an old template on a new k3s":   {version: "2", templates: files{v2: base}, edited: v2},
		"an old name with a new version": {version: "3", templates: files{v2: base}, edited: v2},
		"both, on a new k3s":             {version: "3", templates: files{v2: base, v3: base}, edited: v3},
		"both, on an old k3s":            {version: "2", templates: files{v2: base, v3: base}, edited: v2},
		"no last line end":               {version: "3", templates: files{v3: strings.TrimSpace(base)}, edited: v3},
		"the operator's entry":           {version: "3", templates: files{v3: own}, edited: v3, lacks: "csbx-c-run"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, "", "/opt/csbx/current/bin", test.templates)
			render := func() {
				text, found := h.read()[test.edited]
				if !found {
					text = base
				}
				var rendered strings.Builder
				parsed := template.Must(template.New("").Parse(text + `{{define "base"}}version = ` + test.version + "\n{{end}}"))
				must(t, parsed.Execute(&rendered, nil))
				h.write(files{containerdFile: rendered.String()})
			}
			render()
			before, k3s := h.read(), h.K3s(engine.K3sConfig("/containerd"))
			plan, err := k3s.Register(false)
			must(t, err)
			must(t, h.node(false).write("k3s", plan.Changes[0]))
			render()
			for what, text := range map[string][]byte{"foreseen": plan.Loaded, "rendered": []byte(h.read()[containerdFile])} {
				handlers, err := engine.DumpedHandlers(text)
				must(t, err)
				for name, shim := range h.Handlers() {
					if (handlers[name] == shim) == (name == test.lacks) {
						t.Errorf("the %s handler %s has the path %q", what, name, handlers[name])
					}
				}
			}
			if plan, err = k3s.Register(false); err != nil || len(plan.Changes) > 0 {
				t.Errorf("a second run gives %d changes, %v", len(plan.Changes), err)
			}

			plan, err = k3s.Unregister()
			must(t, err)
			must(t, h.node(true).write("k3s", plan.Changes[0]))
			must(t, configedit.RemoveBackups(filepath.Join(h.Root, dir)))
			render()
			h.wantFiles("after undo", before)
		})
	}
}

func TestUndoKeepsTheBaseOfATemplateThatHasGrown(t *testing.T) {
	const path = "etc/containerd/config-v3.toml.tmpl"
	h := newHost(t, "", "/opt/csbx/current/bin", files{containerdFile: "version = 3\n"})
	k3s := h.K3s(engine.ContainerdConfig)
	plan, err := k3s.Register(false)
	must(t, err)
	h.write(files{path: string(plan.Changes[0].New) + "[debug]\n"})
	plan, err = k3s.Unregister()
	must(t, err)
	h.want(string(plan.Changes[0].New), `{{ template "base" . }}`, "[debug]", "!runtimes")
}

func TestNodeSettings(t *testing.T) {
	for _, test := range []struct{ own, cluster, want string }{
		{"", "", `firecracker_dir = "/bin"`},
		{"debug = true", "max_cpus = 2", "max_cpus = 2\n# END"},
		{"firecracker_dir = '/own'", "max_cpus = 2", "!/bin"},
		{"", "firecracker_dir = '/own'", "!/bin"},
		{"\nmax_cpus = 1", "max_cpus = 2", "config.toml:2:1: the ConfigMap sets max_cpus too"},
		{"", "max_cpus =", "the ConfigMap's config.toml:1:"},
		{"", "# BEGIN csbx\n# END csbx\n", "remove them"},
	} {
		h := newHost(t, "", "/bin", files{settingsFile: test.own})
		change, err := nodeSettings(filepath.Join(h.Root, settingsFile), test.cluster, "/bin")
		if err != nil {
			change.New = []byte(err.Error())
		}
		h.want(string(change.New), test.want)
	}
}

func TestAnotherInstallationIsRefused(t *testing.T) {
	h := newHost(t, "", "/opt/csbx/current/bin", nil)
	d := new(containerd)
	d.loaded.Handlers = h.Handlers()
	must(t, h.node(false).refuseOtherInstallation(d))
	d.loaded.Handlers["csbx"] = ""
	if h.node(false).refuseOtherInstallation(d) == nil {
		t.Error("its handler would be replaced")
	}
	h.install(InstallOptions{VMM: "qemu"})
	if h.node(false).refuseOtherInstallation(new(containerd)) == nil {
		t.Error("its settings would be replaced")
	}
}

func TestBuildsStayWhileTheyAreUsed(t *testing.T) {
	store := buildStore(filepath.Join(t.TempDir(), "csbx"))
	made, existing := filepath.Join(t.TempDir(), "made"), t.TempDir()
	must(t, store.create(made, existing))
	must(t, os.Mkdir(made, 0o755))
	must(t, store.create(made, existing))
	sleep, err := os.ReadFile("/bin/sleep")
	must(t, err)
	add := func(version string) build {
		b, err := store.add(fstest.MapFS{
			"version": {Data: []byte(version)}, "bin/sleep": {Data: sleep, Mode: 0o755}, "bin/link": {Data: []byte("sleep"), Mode: fs.ModeSymlink},
		})
		must(t, err)
		must(t, store.choose(b))
		return b
	}
	used := add("used")
	pod := exec.Command(filepath.Join(store.current().binDir(), "link"), "1000")
	pod.Args[0] = "sleep"
	must(t, pod.Start())
	defer pod.Process.Kill() //nolint:errcheck // It has ended, unless the test has failed.
	unused, previous, current := add("unused"), add("previous"), add("current")
	if got := []bool{used.exists(), unused.exists(), previous.exists(), current.exists()}; !slices.Equal(got, []bool{true, false, true, true}) {
		t.Errorf("of the used, unused, previous and current builds, these exist: %v", got)
	}
	if again := add("current"); again != current {
		t.Errorf("one image gives %s and %s", current, again)
	}

	waited := false
	must(t, store.awaitUnused(t.Context(), func() { waited = pod.Process.Kill() == nil && pod.Wait() != nil }))
	must(t, store.remove())
	if !waited || build(store).exists() || build(made).exists() || !build(existing).exists() {
		t.Errorf("waited: %t; left: the store %t, its directory %t, the node's %t", waited, build(store).exists(), build(made).exists(), build(existing).exists())
	}
}
