package engine

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/coreos/go-systemd/v22/unit"

	"github.com/csbx/csbx/pkg/internal/configedit"
)

const (
	dockerPIDFile    = "/run/docker.pid"
	dockerUnit       = "docker.service"
	dockerInitScript = "/etc/init.d/docker"
)

// unitDirs are where systemd looks. Of files with one name, the first counts.
var unitDirs = []string{"/etc/systemd/system", "/run/systemd/system", "/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"}

// launch is a command line of dockerd, and its environment.
type launch struct {
	// origin names it in a message.
	origin string
	args   []string
	// env is nil if it may not be read.
	env map[string]string
}

// flags returns the values of a long flag.
func (l launch) flags(name string) (values []string) {
	for i, arg := range l.args {
		if value, ok := strings.CutPrefix(arg, "--"+name+"="); ok {
			values = append(values, value)
		} else if arg == "--"+name && i+1 < len(l.args) {
			values = append(values, l.args[i+1])
		}
	}
	return values
}

// flag returns the last value of a long flag, or "".
func (l launch) flag(name string) (value string) {
	for _, value = range l.flags(name) {
	}
	return value
}

func (l launch) configFile() string {
	return filepath.Clean(cmp.Or(l.flag("config-file"), dockerConfig))
}

// assign takes words of the form NAME=VALUE.
func (l launch) assign(words []string) {
	for _, word := range words {
		if name, value, ok := strings.Cut(word, "="); ok {
			l.env[name] = value
		}
	}
}

// launches returns how dockerd will start, and how it has started if it runs.
func (d *Docker) launches() []launch {
	next := d.nextLaunch(nil)
	if running, ok := d.running(); ok {
		return []launch{next, running}
	}
	return []launch{next}
}

func (d *Docker) running() (l launch, ok bool) {
	pid, err := os.ReadFile(d.host.file(cmp.Or(d.nextLaunch(nil).flag("pidfile"), dockerPIDFile)))
	if err != nil {
		return l, false
	}
	dir := d.host.file("/proc/" + strings.TrimSpace(string(pid)))
	l.origin = "the running dockerd's command line"
	if line, err := os.ReadFile(dir + "/cmdline"); err == nil {
		if l.args = strings.Split(string(line), "\x00"); !strings.Contains(l.args[0], "dockerd") {
			return l, false // The pid is another process's by now.
		}
	}
	environment, err := os.ReadFile(dir + "/environ")
	if err == nil {
		l.env = map[string]string{}
		l.assign(strings.Split(string(environment), "\x00"))
	}
	return l, err == nil || errors.Is(err, fs.ErrPermission)
}

// initVariables returns the file that Docker's init script reads, if a script starts it and not systemd.
func (d *Docker) initVariables() string {
	script, err := os.ReadFile(d.host.file(dockerInitScript))
	switch {
	case err != nil || d.host.hasSystemd():
		return ""
	case bytes.Contains(script, []byte("openrc-run")):
		return "/etc/conf.d/docker"
	}
	return "/etc/default/docker"
}

// nextLaunch returns how the service would start dockerd after the changes.
func (d *Docker) nextLaunch(changes []configedit.Change) launch {
	read := func(path string) string {
		if i := slices.IndexFunc(changes, func(c configedit.Change) bool { return c.Path == d.host.file(path) }); i >= 0 {
			return string(changes[i].New)
		}
		text, _ := os.ReadFile(d.host.file(path)) // A missing file sets nothing.
		return string(text)
	}
	if path := d.initVariables(); path != "" {
		l := launch{origin: path, env: map[string]string{}}
		l.assign(words(read(path)))
		l.args = words(l.env["DOCKER_OPTS"])
		return l
	}

	l := launch{origin: dockerUnit, env: map[string]string{}}
	var command string
	var variableFiles []string
	for _, path := range d.unitFiles() {
		options, _ := unit.DeserializeOptions(strings.NewReader(read(path))) // systemd too goes on past a fault.
		for _, option := range options {
			switch value := strings.ReplaceAll(option.Value, "\\\n", " "); {
			case option.Section != "Service":
			case option.Name == "ExecStart":
				command = value
			case option.Name == "Environment" && value == "":
				clear(l.env)
			case option.Name == "Environment":
				l.assign(words(value))
			case option.Name == "EnvironmentFile" && value == "":
				variableFiles = nil
			case option.Name == "EnvironmentFile":
				variableFiles = append(variableFiles, strings.TrimPrefix(value, "-"))
			}
		}
	}
	for _, path := range variableFiles {
		for line := range strings.Lines(read(path)) {
			// A value needs no quotes here, and "export NAME" is no name.
			if name, value, ok := strings.Cut(strings.TrimSpace(line), "="); ok {
				l.env[name] = strings.Join(words(value), " ")
			}
		}
	}
	l.args = words(os.Expand(command, func(name string) string { return l.env[name] }))
	return l
}

// unitFiles returns Docker's unit and its drop-ins, csbx's included, in the order in which they apply.
func (d *Docker) unitFiles() []string {
	main, dropIns := "", map[string]string{}
	for _, dir := range slices.Backward(unitDirs) {
		path := filepath.Join(dir, dockerUnit)
		if _, err := os.Stat(d.host.file(path)); err == nil {
			main = path
		}
		entries, _ := os.ReadDir(d.host.file(path + ".d")) // Most of these are missing.
		for _, entry := range entries {
			if filepath.Ext(entry.Name()) == ".conf" {
				dropIns[entry.Name()] = filepath.Join(path+".d", entry.Name())
			}
		}
	}
	dropIns[filepath.Base(buildDropIn)] = buildDropIn
	files := []string{main}
	for _, name := range slices.Sorted(maps.Keys(dropIns)) {
		files = append(files, dropIns[name])
	}
	return files
}

var (
	wordOrComment = regexp.MustCompile(`#.*|(?:"[^"]*"|'[^']*'|[^\s"'])+`)
	quoted        = regexp.MustCompile(`"([^"]*)"|'([^']*)'`)
)

// words splits text at the spaces outside of quotes, as systemd and the shell do.
func words(text string) (all []string) {
	for _, word := range wordOrComment.FindAllString(text, -1) {
		if !strings.HasPrefix(word, "#") {
			all = append(all, quoted.ReplaceAllString(word, "$1$2"))
		}
	}
	return all
}

// reload takes up daemon.json, and leaves containers running.
func (d *Docker) reload() string {
	if d.host.hasSystemd() {
		return "systemctl reload docker"
	}
	return "kill -HUP $(cat " + dockerPIDFile + ")"
}

// restart takes up the environment too.
func (d *Docker) restart() string {
	if d.host.hasSystemd() {
		return "systemctl daemon-reload && systemctl restart docker"
	}
	return "service docker restart"
}
