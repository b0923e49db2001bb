package engine

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/configfile"
)

const (
	dockerConfig  = "/etc/docker/daemon.json"
	dockerPIDFile = "/run/docker.pid"
	dockerDropIns = "/etc/systemd/system/docker.service.d"

	// firstDockerWithShims is also the first to read buildKitVariable.
	firstDockerWithShims = 23
	buildKitVariable     = "DOCKER_BUILDKIT_RUNC_COMMAND"
)

// Docker is the [Engine] for dockerd.
type Docker struct {
	host    Host
	program string
}

// dockerRuntime is an entry of "runtimes" in daemon.json.
type dockerRuntime struct {
	Type string   `json:"runtimeType,omitempty"`
	Path string   `json:"path,omitempty"`
	Args []string `json:"runtimeArgs,omitempty"`
}

func (r runtimeName) forDocker(h Host, viaShim bool) dockerRuntime {
	switch {
	case viaShim && h.shimOnPath():
		return dockerRuntime{Type: r.shimType()}
	case viaShim:
		return dockerRuntime{Type: r.shimPath(h.BinDir)}
	case r.profile == "":
		return dockerRuntime{Path: h.runtimePath()}
	default:
		return dockerRuntime{Path: h.runtimePath(), Args: []string{"--profile", r.profile}}
	}
}

// wrote returns an entry if it is one that csbx writes, for any version of
// Docker and from any folder. Other entries are the operator's.
func (r runtimeName) wrote(value []byte) (entry dockerRuntime, ok bool) {
	decoder := json.NewDecoder(bytes.NewReader(value))
	decoder.DisallowUnknownFields()
	if decoder.Decode(&entry) != nil {
		return entry, false
	}
	return entry, slices.ContainsFunc([]dockerRuntime{
		{Type: r.shimType()},
		{Type: r.shimPath(filepath.Dir(entry.Type))},
		r.forDocker(Host{BinDir: filepath.Dir(entry.Path)}, false),
	}, entry.equal)
}

func (r dockerRuntime) equal(other dockerRuntime) bool { return reflect.DeepEqual(r, other) }

// Name implements [Engine].
func (d *Docker) Name() string { return "docker" }

// Reload implements [Engine]. A reload leaves containers running.
func (d *Docker) Reload() string {
	if d.host.hasSystemd() {
		return "systemctl reload docker"
	}
	return "kill -HUP $(cat " + dockerPIDFile + ")"
}

func (d *Docker) read() (configfile.Change, *configfile.JSON, error) {
	change, err := configfile.Read(d.host.file(dockerConfig))
	if err != nil {
		return change, nil, err
	}
	config, err := configfile.ParseJSON(change.Path, change.Old)
	if err == nil {
		err = config.NeedObject("runtimes")
	}
	return change, config, err
}

// Register implements [Engine].
func (d *Docker) Register() (plan Plan, err error) {
	major, err := majorVersion(d.program)
	if err != nil {
		return plan, err
	}
	viaShim := major >= firstDockerWithShims
	plan.Summary = fmt.Sprintf("Docker %d runs csbx-runtime in runc's place", major)
	if viaShim {
		plan.Summary = fmt.Sprintf("Docker %d runs csbx through the shim", major)
		if err := d.host.needShims(); err != nil {
			return plan, err
		}
	}
	change, config, err := d.read()
	if err != nil {
		return plan, err
	}
	for _, r := range runtimeNames {
		wanted := r.forDocker(d.host, viaShim)
		if value := config.Get("runtimes", r.name); value != nil {
			entry, ours := r.wrote(value)
			if !ours {
				plan.Notes = append(plan.Notes, ownEntryNote(r.name))
			}
			if !ours || entry.equal(wanted) {
				continue
			}
		}
		value, err := json.Marshal(wanted)
		if err != nil {
			return plan, err
		}
		config.Set(value, "runtimes", r.name)
		change.New = config.Text()
	}
	plan.add(change)
	return plan, nil
}

// Unregister implements [Engine].
func (d *Docker) Unregister() (plan Plan, err error) {
	change, config, err := d.read()
	if err != nil {
		return plan, err
	}
	removed := false
	for _, r := range runtimeNames {
		value := config.Get("runtimes", r.name)
		if value == nil {
			continue
		}
		if _, ours := r.wrote(value); !ours {
			plan.Notes = append(plan.Notes, ownEntryNote(r.name))
			continue
		}
		if string(config.Get("default-runtime")) == `"`+r.name+`"` {
			return plan, fmt.Errorf("%s: the default runtime is %s, and Docker would not start without it; remove that line first",
				config.Place("default-runtime"), r.name)
		}
		config.Delete("runtimes", r.name)
		removed = true
	}
	if !removed {
		return plan, nil
	}
	if config.IsEmpty("runtimes") {
		config.Delete("runtimes")
	}
	change.New = config.Text()
	if config.IsEmpty() && !change.HasBackup() {
		change.New = nil
	}
	plan.add(change)
	return plan, nil
}

// BuildRemedy says how to move the steps of `docker build` off the host's
// kernel, or nothing if they are off it. BuildKit ignores the default runtime.
func (d *Docker) BuildRemedy() string {
	if major, err := majorVersion(d.program); err == nil && major < firstDockerWithShims {
		if _, config, err := d.read(); err == nil && bytes.HasPrefix(config.Get("default-runtime"), []byte(`"csbx`)) {
			return "build with DOCKER_BUILDKIT=0, since this Docker's BuildKit always uses runc"
		}
		return fmt.Sprintf(`set "default-runtime": "csbx" in %s, and build with DOCKER_BUILDKIT=0`, dockerConfig)
	}
	if d.buildsInVM() {
		return ""
	}
	return fmt.Sprintf("put [Service] and Environment=%s=%s in %s/csbx.conf, and restart Docker",
		buildKitVariable, d.host.runtimePath(), dockerDropIns)
}

var (
	inEnvironment = regexp.MustCompile(`(^|\x00)` + buildKitVariable + `=([^\x00]*/)?csbx-runtime\x00`)
	inDropIn      = regexp.MustCompile(`(?m)^\s*Environment=.*` + buildKitVariable + `=(\S*/)?csbx-runtime\b`)
)

// buildsInVM believes the running daemon, or else what systemd will start.
func (d *Docker) buildsInVM() bool {
	if pid, err := os.ReadFile(d.host.file(dockerPIDFile)); err == nil {
		if environment, err := os.ReadFile(d.host.file("/proc/" + strings.TrimSpace(string(pid)) + "/environ")); err == nil {
			return inEnvironment.Match(environment)
		}
	}
	dropIns, _ := filepath.Glob(d.host.file(dockerDropIns + "/*.conf")) // The pattern is well formed.
	return slices.ContainsFunc(dropIns, func(path string) bool {
		text, err := os.ReadFile(path)
		return err == nil && inDropIn.Match(text)
	})
}
