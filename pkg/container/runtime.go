// Package container is the OCI lifecycle of containers that run in microVMs.
//
// Each guest process has a stand-in on the host, which is the pid that callers
// see. The first container of a VM has the VM's monitor as its stand-in, and
// further containers of the same pod have plain ones.
//
// Stand-ins and helpers are the calling program, executed again, so its main
// function must begin with [RunHelper].
package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/standin"
)

// Engines match the text of these errors, so it is runc's.
var (
	ErrNotExist   = errors.New("container does not exist")
	ErrExist      = errors.New("container with given ID already exists")
	ErrNotRunning = errors.New("container not running")
)

// DefaultRoot is where containers' state is kept unless an engine says otherwise.
const DefaultRoot = "/run/csbx"

const maxIDLength = 200

var idPattern = regexp.MustCompile(`^[\w+.-]+$`)

// Options are the global flags. A zero value leaves the choice to the
// environment, the configuration file or the default.
type Options struct {
	// Root holds the state of containers.
	Root          string
	SystemdCgroup bool
	ConfigFile    string
	VMM           string
	// Profile is a name or a file, which annotations can only narrow.
	Profile     string
	AllowEgress []string
	WarmStart   *bool
	Debug       bool
	// Log takes the messages of a sandbox's monitor, as JSON if LogJSON is
	// set. Without it they go to a file among the container's state.
	Log     *os.File
	LogJSON bool
}

// Runtime makes and finds containers.
type Runtime struct{ options Options }

// NewRuntime returns a runtime. Only [Runtime.Create] reads the configuration,
// so that a mistake in it never keeps a container from being stopped.
func NewRuntime(options Options) (*Runtime, error) {
	if options.Root == "" {
		options.Root = DefaultRoot
	}
	var err error
	options.Root, err = filepath.Abs(options.Root)
	return &Runtime{options: options}, err
}

func (r *Runtime) settings() (*settings.Settings, error) {
	o := r.options
	return settings.Load(settings.Flags{
		File: o.ConfigFile, VMM: settings.VMM(o.VMM), Profile: o.Profile,
		AllowEgress: o.AllowEgress, WarmStart: o.WarmStart, Debug: o.Debug,
	}, os.Getenv)
}

func checkID(id string) error {
	if len(id) > maxIDLength || !idPattern.MatchString(id) || id == "." || id == ".." {
		return fmt.Errorf("invalid container ID %.80q; use up to %d letters, digits and the characters _ + . -", id, maxIDLength)
	}
	return nil
}

// Load finds a container. The caller closes it.
func (r *Runtime) Load(id string) (*Container, error) {
	c, err := r.open(id)
	if err != nil {
		return nil, err
	}
	if err := c.load(stateFile); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (r *Runtime) open(id string) (*Container, error) {
	if err := checkID(id); err != nil {
		return nil, err
	}
	dir, err := os.Open(filepath.Join(r.options.Root, id))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotExist
	}
	if err != nil {
		return nil, err
	}
	return &Container{runtime: r, dir: dir, record: record{ID: id}}, nil
}

// List returns the state of every container.
func (r *Runtime) List() ([]State, error) {
	entries, err := os.ReadDir(r.options.Root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var states []State
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		c, err := r.Load(entry.Name())
		if err == nil {
			states = append(states, c.State())
			c.Close()
		} else if !errors.Is(err, ErrNotExist) {
			logrus.Warn(err)
		}
	}
	return states, nil
}

// RunHelper does the work of a stand-in or a helper and exits, if this process
// was started as one. Otherwise it returns at once.
func RunHelper() {
	switch name := os.Args[0]; {
	case name == monitor.ProgramName:
		os.Exit(monitor.Main())
	case name == standin.ProgramName:
		os.Exit(standin.Main())
	case name == "/proc/self/exe" && len(os.Args) == 2 && os.Args[1] == monitor.FileServerProgramName:
		if err := fileserver.Main(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
}
