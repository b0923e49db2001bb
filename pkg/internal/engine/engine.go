// Package engine finds the container engines of a host, and edits their
// configuration so that they know csbx's runtime names.
//
// Edits are made to the text, so that comments, order and layout stay. Nothing
// here talks to a daemon.
package engine

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/csbx/csbx/pkg/internal/configedit"
)

// Host says where things are on a machine.
type Host struct {
	// Root is put before the paths of the engines' files. It is "/" but in tests.
	Root string
	// Path lists the folders to look for engines in.
	Path []string
	// BinDir holds csbx-runtime and the shim.
	BinDir string
}

// DaemonPath is the PATH that systemd gives to a service.
var DaemonPath = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}

// LocalHost describes this machine, with csbx's programs in binDir.
func LocalHost(binDir string) Host {
	return Host{Root: "/", Path: append(filepath.SplitList(os.Getenv("PATH")), DaemonPath...), BinDir: binDir}
}

// Engine is a container engine that is installed.
type Engine interface {
	// Name is the engine's name, in lower case.
	Name() string
	// Register plans the changes that add the runtime names, and if asked make
	// csbx the default runtime. A default that an earlier call has set stays.
	Register(asDefault bool) (Plan, error)
	// Unregister plans the changes that take all that out again. It refuses to
	// remove a runtime that the operator has made the default.
	Unregister() (Plan, error)
}

// Plan is what to do to an engine's files. It has no change where they are as wanted.
type Plan struct {
	// Changes are in an order in which each leaves the engine safe.
	Changes []configedit.Change
	// Reload is the command that makes the daemon take up its files, if it needs one.
	Reload string
	// Loaded is the configuration that containerd will load after the changes.
	Loaded []byte
	// RunsBuilds says that the engine's build steps go through csbx.
	RunsBuilds bool
	// Summary says how the engine reaches csbx once the names are registered.
	Summary string
	// Notes say what is left alone, and why.
	Notes []string
}

func (p *Plan) add(change configedit.Change) {
	if change.Needed() {
		p.Changes = append(p.Changes, change)
	}
}

// Find returns the engines whose programs are on the host.
func (h Host) Find() (engines []Engine) {
	if program := h.lookPath("dockerd"); program != "" {
		engines = append(engines, &Docker{host: h, program: program})
	}
	if h.lookPath("containerd") != "" {
		engines = append(engines, h.Containerd(ContainerdConfig))
	}
	if h.lookPath("podman") != "" {
		engines = append(engines, podman{h})
	}
	return engines
}

func (h Host) lookPath(name string) string {
	for _, dir := range h.Path {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil && filepath.IsAbs(path) {
			return path
		}
	}
	return ""
}

func (h Host) file(path string) string { return filepath.Join(h.Root, path) }

func (h Host) runtimePath() string { return filepath.Join(h.BinDir, "csbx-runtime") }

func (h Host) hasSystemd() bool {
	_, err := os.Stat(h.file("/run/systemd/system"))
	return err == nil
}

// shimOnPath tells whether a daemon finds the shim by its runtime type alone.
func (h Host) shimOnPath() bool { return slices.Contains(DaemonPath, h.BinDir) }

// runtimeName is a name that users choose csbx by.
type runtimeName struct{ name, profile string }

// plainName is the one with no profile.
const plainName = "csbx"

var runtimeNames = []runtimeName{
	{plainName, ""}, {"csbx-c-build", "c-build"}, {"csbx-c-run", "c-run"}, {"csbx-c-debug", "c-debug"},
}

func isRuntimeName(name string) bool {
	return slices.ContainsFunc(runtimeNames, func(r runtimeName) bool { return r.name == name })
}

func (r runtimeName) shimType() string { return "io.containerd." + r.name + ".v2" }

func (r runtimeName) shimPath(binDir string) string {
	return filepath.Join(binDir, "containerd-shim-"+r.name+"-v2")
}

// needShims refuses to register a shim that is not there.
func (h Host) needShims() error {
	for _, r := range runtimeNames {
		if _, err := exec.LookPath(h.file(r.shimPath(h.BinDir))); err != nil {
			return fmt.Errorf("%s is missing; install all of csbx, with `make install` or a package", r.shimPath(h.BinDir))
		}
	}
	return nil
}

func ownEntryNote(name string) string {
	return fmt.Sprintf("the runtime %s is not as csbx writes it, so it is left alone", name)
}

func errStillDefault(place, name string) error {
	return fmt.Errorf("%s: the default runtime is %s, and the engine would not work without it; remove that setting first", place, name)
}

var versionSyntax = regexp.MustCompile(`version v?(\d+)\.\d+`)

// majorVersion asks a program for its version.
func majorVersion(program string) (int, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, program, "--version").Output()
	if err != nil {
		return 0, fmt.Errorf("run %s --version: %w", program, err)
	}
	match := versionSyntax.FindSubmatch(output)
	if match == nil {
		return 0, fmt.Errorf("%s --version prints %.80q, which holds no version", program, output)
	}
	return strconv.Atoi(string(match[1]))
}
