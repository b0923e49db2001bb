// Package container is the OCI lifecycle of containers that run in microVMs.
//
// Each guest process has a stand-in on the host, which is the pid that callers
// see. Stand-ins and helpers are the calling program, executed again, so its
// main function must begin with [RunHelper].
//
// The package leaves the rest of the program alone: its descriptors, signals,
// threads and logger. The two exceptions are asked for by name, [IO.Foreground]
// and [Runtime.EnterCommandBundle].
package container

import (
	"cmp"
	"os"
	"path/filepath"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/sandbox"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// Engines match the text of these errors, so it is runc's.
var (
	ErrNotExist   = state.ErrNotExist
	ErrExist      = state.ErrExist
	ErrNotRunning = protocol.ErrNotRunning
)

// DefaultRoot is where containers' state is kept unless an engine says otherwise.
const DefaultRoot = "/run/csbx"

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
	// HostEgress gives a container whose egress list is not empty no engine's
	// network. Its TCP connections are made from this process's network instead.
	HostEgress bool
	WarmStart  *bool
	Debug      bool
	// Log takes the messages of the runtime and its monitors, as JSON if LogJSON
	// is set. Without it, those about a container go to a file among its state,
	// and the rest to stderr.
	Log     *os.File
	LogJSON bool
}

// Settings returns the configuration in force under these options.
func (o Options) Settings() (*settings.Settings, error) {
	s, err := settings.Load(settings.Flags{
		File: o.ConfigFile, VMM: settings.VMM(o.VMM), Profile: o.Profile,
		AllowEgress: o.AllowEgress, WarmStart: o.WarmStart, Debug: o.Debug,
	}, os.Getenv)
	if err == nil {
		s.HostEgress = o.HostEgress
	}
	return s, err
}

// Runtime makes and finds containers. It is safe for concurrent use.
type Runtime struct {
	options Options
	root    state.Root
	log     *sandbox.Log
}

// NewRuntime returns a runtime. Only [Runtime.Create] reads the configuration,
// so that a mistake in it never keeps a container from being stopped.
func NewRuntime(options Options) (*Runtime, error) {
	root, err := filepath.Abs(cmp.Or(options.Root, DefaultRoot))
	return &Runtime{options: options, root: state.Root(root), log: sandbox.NewLog(options.Log, options.LogJSON, options.Debug)}, err
}

// Load finds a container. The caller closes it.
func (r *Runtime) Load(id string) (*Container, error) {
	entry, err := r.root.Load(id)
	if err != nil {
		return nil, err
	}
	c := r.container(entry)
	c.settleIfAbandoned()
	return c, nil
}

// List returns the state of every container.
func (r *Runtime) List() ([]State, error) {
	records, err := r.root.List(func(err error) { r.log.Warn(err) })
	var states []State
	for _, record := range records {
		if !record.Settled() {
			if c, err := r.Load(record.ID); err == nil {
				record = c.entry.Container
				c.Close()
			}
		}
		states = append(states, stateOf(&record))
	}
	return states, err
}

// RunHelper does the work of a stand-in or a helper and exits, if this process
// was started as one. Otherwise it returns at once.
func RunHelper() { helper.Dispatch() }
