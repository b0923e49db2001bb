package engine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/csbx/csbx/pkg/internal/configedit"
	"github.com/csbx/csbx/pkg/internal/failure"
)

// BuildKit ignores Docker's default runtime. It runs its steps with the program
// that a variable in dockerd's environment names, or else with runc.

const (
	buildVariable               = "DOCKER_BUILDKIT_RUNC_COMMAND"
	firstDockerWithBuildSetting = 26
	buildDropIn                 = "/etc/systemd/system/" + dockerUnit + ".d/csbx.conf"

	oldDockerRemedy = "upgrade to Docker 26 or later, or set DOCKER_BUILDKIT=0 for every build and for this command"
)

var errBuildsOnHost = errors.New("BuildKit runs its steps on the host's kernel")

func (l launch) buildsInVM() bool { return filepath.Base(l.env[buildVariable]) == "csbx-runtime" }

// choosesBuildKit tells whether a plain `docker build` would.
func choosesBuildKit(config *configedit.JSON, major int) bool {
	if chosen, err := strconv.ParseBool(os.Getenv("DOCKER_BUILDKIT")); err == nil {
		return chosen
	}
	return major >= firstDockerWithShims || string(config.Get("features", "buildkit")) == "true"
}

func (d *Docker) buildSetting() string { return buildVariable + "=" + d.host.runtimePath() }

// setBuilds returns the changes that put the variable in dockerd's environment, or take it out.
func (d *Docker) setBuilds(set bool) (changes []configedit.Change, err error) {
	// The drop-in is written with no systemd too: this may be an image that boots with it.
	lines := map[string]string{buildDropIn: "[Service]\nEnvironment=" + unitWord(d.buildSetting()) + "\n"}
	if path := d.initVariables(); path != "" {
		// systemd may read this file too, and takes no "export" before a name.
		lines[path] = fmt.Sprintf("%s=%s\nexport %[1]s\n", buildVariable, shellQuote(d.host.runtimePath()))
	}
	for _, path := range []string{buildDropIn, "/etc/default/docker", "/etc/conf.d/docker"} {
		if !set {
			lines[path] = ""
		} else if lines[path] == "" {
			continue
		}
		change, err := configedit.SetLines(d.host.file(path), lines[path])
		if err != nil {
			return nil, err
		}
		if change.Needed() {
			changes = append(changes, change)
		}
	}
	return changes, nil
}

func unitWord(word string) string {
	if word = strings.ReplaceAll(word, "%", "%%"); strings.ContainsAny(word, " \t\"'\\") {
		return strconv.Quote(word)
	}
	return word
}

// registerBuilds sends BuildKit's steps through csbx if that is the default
// runtime, which then has the name chosen. It keeps an earlier setting up to date.
func (d *Docker) registerBuilds(plan *Plan, chosen string, major int) error {
	if major < firstDockerWithBuildSetting {
		if chosen != "" {
			plan.Notes = append(plan.Notes, fmt.Sprintf("before Docker %d, %v; %s", firstDockerWithBuildSetting, errBuildsOnHost, oldDockerRemedy))
		}
		return nil
	}
	removal, err := d.setBuilds(false)
	if err != nil || chosen == "" && len(removal) == 0 {
		return err
	}
	plan.RunsBuilds = true
	// The operator may have set it already.
	if len(removal) > 0 || !d.nextLaunch(nil).buildsInVM() {
		changes, err := d.setBuilds(true)
		if err != nil {
			return err
		}
		if next := d.nextLaunch(changes); chosen != "" && !next.buildsInVM() {
			return fmt.Errorf("%s or a file that it reads overrides %s, so that %w; remove that setting", next.origin, buildVariable, errBuildsOnHost)
		}
		if plan.Changes = slices.Concat(changes, plan.Changes); len(changes) > 0 {
			plan.Reload = d.restart()
		}
	}
	if running, ok := d.running(); ok && running.env != nil && !running.buildsInVM() {
		plan.Notes = append(plan.Notes, "until dockerd is restarted, "+errBuildsOnHost.Error()+"; a reload is not enough")
		plan.Reload = d.restart()
	}
	if !d.host.hasSystemd() && d.initVariables() == "" {
		plan.Notes = append(plan.Notes, "unless systemd starts dockerd, start it with "+d.buildSetting()+" in its environment")
	}
	if chosen != "" && chosen != plainName {
		plan.Notes = append(plan.Notes, "BuildKit's steps get plain csbx, without the profile or options of the runtime "+chosen)
	}
	return nil
}

func (d *Docker) unregisterBuilds(plan *Plan, chosen string) error {
	changes, err := d.setBuilds(false)
	if len(changes) > 0 {
		plan.Changes, plan.Reload = append(plan.Changes, changes...), d.restart()
	}
	if next := d.nextLaunch(changes); next.buildsInVM() {
		plan.Notes = append(plan.Notes, "your own setting of "+buildVariable+" for "+next.origin+" is left alone; dockerd does not start once that program is gone")
	} else if chosen != "" {
		plan.Notes = append(plan.Notes, fmt.Sprintf("your own runtime %s stays the default, but %v", chosen, errBuildsOnHost))
	}
	return err
}

// CheckBuilds fails unless BuildKit's steps run in a VM, now and after dockerd's
// next start. expected says that the operator counts on that, having made csbx
// the default runtime.
func (d *Docker) CheckBuilds() (expected bool, err error) {
	_, config, err := d.read(dockerConfig)
	if err != nil {
		// The check of the engine reports that. The command line may still tell.
		config, _ = configedit.ParseJSON(dockerConfig, nil)
	}
	chosen, fault := d.csbxDefault(config), errBuildsOnHost
	remedy := "run `csbx-runtime install --default`, or start dockerd with " + d.buildSetting()
	if expected = chosen != ""; expected {
		fault = fmt.Errorf("the default runtime is %s, but %w", chosen, fault)
		remedy = "run `csbx-runtime install`, and restart Docker with " + d.buildSetting()
	}
	major, err := majorVersion(d.program)
	running, runs := d.running()
	next := d.nextLaunch(nil)
	switch {
	case err != nil:
		return expected, err
	case major < firstDockerWithBuildSetting && !expected:
		return false, failure.WithRemedy(fault, "upgrade to Docker 26 or later, or make csbx the default runtime and build with DOCKER_BUILDKIT=0")
	case major < firstDockerWithBuildSetting:
		return choosesBuildKit(config, major), failure.WithRemedy(fault, oldDockerRemedy)
	case runs && running.env == nil:
		return expected, failure.WithRemedy(errors.New("dockerd's environment cannot be read"), "run check as root")
	case runs && !running.buildsInVM() && next.buildsInVM():
		return expected, failure.WithRemedy(fault, "dockerd was started without "+buildVariable+"; run `"+d.restart()+"`")
	case runs && !running.buildsInVM(), !runs && !next.buildsInVM():
		return expected, failure.WithRemedy(fault, remedy)
	case !next.buildsInVM() && d.host.hasSystemd():
		return expected, failure.WithRemedy(fmt.Errorf("%w once dockerd is restarted", fault), remedy)
	}
	return expected, nil
}
