package engine

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/csbx/csbx/pkg/internal/configedit"
)

const (
	dockerConfig  = "/etc/docker/daemon.json"
	dockerDefault = "default-runtime"
	// replacedDefault says that csbx has set the default runtime, since JSON has no
	// comments. It holds the value from before, or null.
	replacedDefault = "/etc/csbx/docker-default-runtime.json"

	firstDockerWithShims = 23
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

func (d *Docker) read(path string) (configedit.Change, *configedit.JSON, error) {
	change, err := configedit.Read(d.host.file(path))
	if err != nil {
		return change, nil, err
	}
	config, err := configedit.ParseJSON(change.Path, change.Old)
	if err == nil {
		err = config.NeedObject("runtimes")
	}
	return change, config, err
}

// Register implements [Engine].
func (d *Docker) Register(asDefault bool) (plan Plan, err error) {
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
	change, config, err := d.read(dockerConfig)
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
	chosen := d.csbxDefault(config)
	if asDefault && chosen == "" {
		if err := d.setDefault(&plan, config, major); err != nil {
			return plan, err
		}
		chosen, change.New = plainName, config.Text()
	}
	if change.Needed() {
		plan.Reload = d.reload()
	}
	// The setting for builds comes first, so that the default is never without it.
	if err := d.registerBuilds(&plan, chosen, major); err != nil {
		return plan, err
	}
	plan.add(change)
	return plan, nil
}

// setDefault makes csbx the default runtime, and records the one that it replaces.
func (d *Docker) setDefault(plan *Plan, config *configedit.JSON, major int) error {
	if major < firstDockerWithBuildSetting && choosesBuildKit(config, major) {
		return fmt.Errorf("the builds of Docker %d would stay on the host's kernel; %s", major, oldDockerRemedy)
	}
	for _, l := range d.launches() {
		// dockerd does not start with a setting in both places.
		if name := l.flag(dockerDefault); name != "" {
			return fmt.Errorf("%s has --default-runtime %s; remove that flag, or set it to csbx", l.origin, name)
		}
		if path := l.configFile(); path != dockerConfig {
			return fmt.Errorf("%s names the file %s, which csbx does not edit; set the default there, and run install again", l.origin, path)
		}
	}
	record, err := configedit.Read(d.host.file(replacedDefault))
	if err != nil {
		return err
	}
	record.New, record.Generated = fmt.Appendln(nil, cmp.Or(string(config.Get(dockerDefault)), "null")), true
	plan.add(record)
	config.Set([]byte(strconv.Quote(plainName)), dockerDefault)
	return nil
}

// unsetDefault undoes setDefault, unless the operator has chosen another runtime since.
func (d *Docker) unsetDefault(config *configedit.JSON) (record configedit.Change, undone bool, err error) {
	if record, err = configedit.Read(d.host.file(replacedDefault)); err != nil || record.Old == nil {
		return record, false, err
	}
	record.New = nil
	if stringOf(config.Get(dockerDefault)) != plainName {
		return record, false, nil
	}
	// A name with dots is a shim's, and needs no entry.
	if name := stringOf(record.Old); name == "runc" || strings.Contains(name, ".") || config.Get("runtimes", name) != nil {
		config.Set(bytes.TrimSpace(record.Old), dockerDefault)
	} else {
		config.Delete(dockerDefault)
	}
	return record, true, nil
}

// stringOf returns the string in a JSON value, or "".
func stringOf(value []byte) (text string) {
	_ = json.Unmarshal(value, &text) // Any other value is no name.
	return text
}

// csbxDefault returns the default runtime if that is csbx, under whatever name.
// It may be set in dockerd's file or on its command line, now or at its next start.
func (d *Docker) csbxDefault(config *configedit.JSON) string {
	for _, l := range append(d.launches(), launch{}) {
		file := config
		if path := l.configFile(); path != dockerConfig {
			if _, other, err := d.read(path); err == nil {
				file = other
			}
		}
		name := cmp.Or(l.flag(dockerDefault), stringOf(file.Get(dockerDefault)))
		programs := []string{name, stringOf(file.Get("runtimes", name, "path")), stringOf(file.Get("runtimes", name, "runtimeType"))}
		for _, added := range l.flags("add-runtime") {
			if path, ok := strings.CutPrefix(added, name+"="); ok {
				programs = append(programs, path)
			}
		}
		if slices.ContainsFunc(programs, func(program string) bool { return csbxProgram.MatchString(filepath.Base(program)) }) {
			return name
		}
	}
	return ""
}

var csbxProgram = regexp.MustCompile(`^(io\.containerd\.|containerd-shim-)?csbx\b`)

// Unregister implements [Engine].
func (d *Docker) Unregister() (plan Plan, err error) {
	change, config, err := d.read(dockerConfig)
	if err != nil {
		return plan, err
	}
	record, edited, err := d.unsetDefault(config)
	if err != nil {
		return plan, err
	}
	if edited {
		// A reload keeps a default that the file no longer names.
		plan.Reload = d.restart()
	}
	for _, r := range runtimeNames {
		value := config.Get("runtimes", r.name)
		if value == nil {
			continue
		}
		if _, ours := r.wrote(value); !ours {
			plan.Notes = append(plan.Notes, ownEntryNote(r.name))
			continue
		}
		if stringOf(config.Get(dockerDefault)) == r.name {
			return plan, errStillDefault(config.Place(dockerDefault), r.name)
		}
		for _, l := range d.launches() {
			if l.flag(dockerDefault) == r.name {
				return plan, errStillDefault(l.origin, r.name)
			}
		}
		config.Delete("runtimes", r.name)
		edited = true
	}
	if edited {
		if config.IsEmpty("runtimes") {
			config.Delete("runtimes")
		}
		if change.New = config.Text(); config.IsEmpty() && !change.HasBackup() {
			change.New = nil
		}
		plan.Reload = cmp.Or(plan.Reload, d.reload())
	}
	plan.add(change)
	plan.add(record)
	return plan, d.unregisterBuilds(&plan, d.csbxDefault(config))
}
