package engines

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
)

const shimType = "io.containerd.csbx.v2"

// engine is a client and its daemons, at one version.
type engine struct {
	name string
	// client is the command: docker, nerdctl, podman or ctr.
	client string
	// folders are those of the cache that hold the programs, in the order of PATH.
	folders []string
	// viaShim is false where the engine runs csbx-runtime as it would runc.
	viaShim bool
	// byDefault is how much of the table the default run gives it.
	byDefault extent
	// imageStore makes Docker keep images in containerd, as 29 does by default.
	imageStore bool
	// driver, if set, is a storage driver or snapshotter whose layers are no overlays.
	driver string
}

// extent is a part of the table of cases.
type extent int

const (
	nothing extent = iota
	smoke
	short
)

var engines = []engine{
	{name: "docker-28", client: "docker", folders: []string{"sid"}, viaShim: true, byDefault: short},
	{name: "docker-28-image-store", client: "docker", folders: []string{"sid"}, viaShim: true, imageStore: true},
	{name: "docker-20.10", client: "docker", folders: []string{"bookworm"}, byDefault: smoke},
	{name: "nerdctl", client: "nerdctl", folders: []string{"sid", "nerdctl"}, viaShim: true, byDefault: smoke},
	{name: "podman", client: "podman", folders: []string{"bookworm"}, byDefault: smoke},
	{name: "docker-28-vfs", client: "docker", folders: []string{"sid"}, viaShim: true, driver: "vfs"},
	{name: "nerdctl-native", client: "nerdctl", folders: []string{"sid", "nerdctl"}, viaShim: true, driver: "native"},
	{name: "podman-vfs", client: "podman", folders: []string{"bookworm"}, driver: "vfs"},
	{name: "containerd-2", client: "ctr", folders: []string{"sid"}, viaShim: true, byDefault: short},
	{name: "containerd-1.7", client: "ctr", folders: []string{"trixie"}, viaShim: true},
	{name: "containerd-1.6", client: "ctr", folders: []string{"bookworm"}, viaShim: true},
}

// docker29 takes minutes to compile, so it has a target of its own.
var docker29 = engine{name: "docker-29", client: "docker", folders: []string{"moby", "sid"}, viaShim: true, imageStore: true}

// chosenEngines are those that CSBX_TEST_ENGINES may run.
func chosenEngines() []engine {
	if os.Getenv("CSBX_TEST_ENGINES") == docker29.name {
		return []engine{docker29}
	}
	return engines
}

// templates is a directory that all hosts share, so that each size of VM boots once.
var templates string

func TestMain(m *testing.M) {
	var err error
	if templates, err = os.MkdirTemp("", "csbx-templates-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(templates)
	m.Run()
}

func newHost(t *testing.T, folders ...string) *daemon.Host {
	t.Helper()
	h := daemon.NewHost(t, folders...)
	h.Must(t, "mount", "--bind", "--mkdir", templates, "/var/lib/csbx/templates")
	return h
}

// installation is an engine that runs in a host, with runc or csbx as its runtime.
type installation struct {
	engine
	csbx       bool
	host       *daemon.Host
	containerd *daemon.Daemon
	loaded     map[string]bool
}

func (e engine) install(t *testing.T, csbx bool) *installation {
	t.Helper()
	i := &installation{engine: e, csbx: csbx, host: newHost(t, e.folders...), loaded: map[string]bool{}}
	root := daemon.Cached(t, filepath.Join("engines", e.folders[0]))
	if e.folders[0] == "bookworm" {
		i.host.LinkLibraries(t, e.folders[0])
	}
	if e.driver != "" {
		variable := map[string]string{"docker": "DOCKER_DRIVER", "nerdctl": "CONTAINERD_SNAPSHOTTER", "podman": "STORAGE_DRIVER"}[e.client]
		i.host.Env = append(i.host.Env, variable+"="+e.driver)
	}
	switch e.client {
	case "docker":
		i.startDocker(t)
	case "podman":
		i.configurePodman(t)
	default:
		i.host.Env = append(i.host.Env, "CNI_PATH="+root+"/usr/lib/cni")
		i.containerd = i.host.StartContainerd(t, e.containerdConfig())
	}
	if e.driver != "" && !regexp.MustCompile(`(Storage Driver|graphDriverName): `+e.driver).MatchString(i.host.Must(t, e.client, "info")) {
		t.Fatalf("%s does not use the driver %s", e.client, e.driver)
	}
	return i
}

// containerdConfig lets containerd unpack images for the engine's snapshotter.
func (e engine) containerdConfig() string {
	if e.driver == "" {
		return ""
	}
	return fmt.Sprintf(`disabled_plugins = ["io.containerd.grpc.v1.cri"]
[[plugins."io.containerd.transfer.v1.local".unpack_config]]
platform = "linux/%s"
snapshotter = %q`, runtime.GOARCH, e.driver)
}

// startDocker configures Docker as docs/reference/engines.md says.
func (i *installation) startDocker(t *testing.T) {
	t.Helper()
	runtime := daemon.Bin(t, "csbx-runtime")
	runtimes := fmt.Sprintf(`"csbx": {"path": %q}, "csbx-c-build": {"path": %[1]q, "runtimeArgs": ["--profile", "c-build"]}`, runtime)
	if i.viaShim {
		runtimes = `"csbx": {"runtimeType": "io.containerd.csbx.v2"}, "csbx-c-build": {"runtimeType": "io.containerd.csbx-c-build.v2"}`
	}
	defaultRuntime := "runc"
	if i.csbx {
		defaultRuntime = "csbx"
		i.host.Env = append(i.host.Env, "DOCKER_BUILDKIT_RUNC_COMMAND="+runtime)
	}
	plugins := daemon.Cached(t, "engines/sid/usr/libexec/docker/cli-plugins")
	i.host.WriteFile(t, i.host.Dir+"/.docker/config.json", fmt.Sprintf(`{"cliPluginsExtraDirs": [%q]}`, plugins))
	i.containerd = i.host.StartContainerd(t, "")
	// Docker 29 sends a time namespace, which Debian 12's runc refuses.
	features := fmt.Sprintf(`"containerd-snapshotter": %t, "time-namespaces": %t`, i.imageStore, i.csbx)
	i.host.StartDocker(t, fmt.Sprintf(`{"experimental": true, "default-runtime": %q, "runtimes": {%s}, "features": {%s}}`, defaultRuntime, runtimes, features))
	if status := i.host.Must(t, "docker", "info", "-f", "{{.DriverStatus}}"); strings.Contains(status, "io.containerd.snapshotter") != i.imageStore {
		t.Fatalf("Docker has the wrong image store: %s", status)
	}
}

func (i *installation) configurePodman(t *testing.T) {
	t.Helper()
	runtime := "runc"
	if i.csbx {
		runtime = "csbx"
	}
	// Podman does not pass its environment on to the runtime.
	i.host.WriteFile(t, "/etc/csbx/config.toml", csbxConfig())
	i.host.ConfigurePodman(t, i.folders[0], fmt.Sprintf("runtime = %q\n[engine.runtimes]\ncsbx = [%q]\n", runtime, daemon.Bin(t, "csbx-runtime")))
}

// csbxConfig returns a config.toml that chooses the VMM that the environment does.
func csbxConfig() string {
	var config strings.Builder
	for _, key := range []string{"vmm", "firecracker_dir"} {
		if value := os.Getenv("CSBX_" + strings.ToUpper(key)); value != "" {
			fmt.Fprintf(&config, "%s = %q\n", key, value)
		}
	}
	return config.String()
}

// command returns the client's command line. The clients of containerd have no
// default runtime to set, so they are told each time.
func (i *installation) command(words string, args ...string) []string {
	line := slices.Concat([]string{i.client}, strings.Fields(words), args)
	creates := line[1] == "run" || line[1] == "create"
	if i.csbx && creates && (i.client == "nerdctl" || i.client == "ctr") && !slices.Contains(line, "--runtime") {
		line = slices.Insert(line, 2, "--runtime", shimType)
	}
	return line
}

func (i *installation) load(t *testing.T, archive string) {
	t.Helper()
	if i.loaded[archive] {
		return
	}
	verb := "load -i"
	if i.client == "ctr" {
		verb = "images import"
	}
	i.host.Must(t, i.command(verb, archive)...)
	i.loaded[archive] = true
}

// removeContainers clears the way for the next case.
func (i *installation) removeContainers(t *testing.T) {
	t.Helper()
	removeAll := func(list, remove string) {
		if ids := strings.Fields(i.host.Must(t, i.command(list)...)); len(ids) > 0 {
			// One that removes itself meanwhile makes this fail; a real leftover shows in the leak check.
			i.host.Run(t, "", i.command(remove, ids...)...)
		}
	}
	switch i.client {
	case "ctr":
		removeAll("tasks list -q", "tasks delete --force")
		removeAll("containers list -q", "containers delete")
	case "podman":
		removeAll("ps -aq", "rm -f -t 0")
	default:
		removeAll("ps -aq", "rm -f")
	}
}
