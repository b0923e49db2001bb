// Package shim serves containerd's task API on top of the csbx-runtime command.
//
// It drives that command as containerd's own shim drives runc. The pids that it
// reaps and reports belong to host processes that stand in for guest processes.
// What it adds are the guest's statistics and OOM events, which the stock shim
// would read from the host cgroup that holds the whole VM.
//
// This is the only package that imports the 1.7 line of containerd, whose task
// API every daemon since 1.6 accepts.
package shim

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/pkg/shutdown"
	"github.com/containerd/containerd/plugin"
	"github.com/containerd/containerd/runtime/v2/shim"
	runc "github.com/containerd/go-runc"
)

// Main runs the shim with the process's arguments, and exits on failure.
func Main() {
	name := nameOf(os.Args[0])
	exitIfFailed := func(err error) {
		if err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", name.runtimeType(), err)
			os.Exit(1)
		}
	}
	switch args := os.Args[1:]; {
	case slices.Equal(args, []string{"-info"}):
		// The 1.7 line predates this flag, with which newer daemons ask for features.
		exitIfFailed(writeInfo(context.Background(), name, os.Stdout))
		return
	case len(args) == 2 && args[0] == loggerFlag:
		exitIfFailed(becomeLogger(args[1]))
	}

	runc.Monitor = newReapingMonitor()
	plugin.Register(&plugin.Registration{
		Type:     plugin.TTRPCPlugin,
		ID:       "task",
		Requires: []plugin.Type{plugin.EventPlugin, plugin.InternalPlugin},
		InitFn:   func(ic *plugin.InitContext) (any, error) { return initService(ic, name) },
	})
	shim.RunManager(context.Background(), manager{name})
}

func initService(ic *plugin.InitContext, name name) (*service, error) {
	publisher, err := ic.GetByID(plugin.EventPlugin, "publisher")
	if err != nil {
		return nil, err
	}
	stopper, err := ic.GetByID(plugin.InternalPlugin, "shutdown")
	if err != nil {
		return nil, err
	}
	return newService(ic.Context, name, daemon(ic.Address), publisher.(shim.Publisher), stopper.(shutdown.Service))
}

// name is the middle of the name that the shim was called by: "csbx" for
// containerd-shim-csbx-v2. A link named containerd-shim-csbx-PROFILE-v2 pins a
// profile. That is the one way to choose that every client of containerd has,
// since nerdctl sends no options.
type name string

const plainName name = "csbx"

func nameOf(argv0 string) name {
	middle := strings.TrimSuffix(strings.TrimPrefix(filepath.Base(argv0), "containerd-shim-"), "-v2")
	if !strings.HasPrefix(middle, string(plainName)+"-") {
		return plainName
	}
	return name(middle)
}

func (n name) runtimeType() string {
	return "io.containerd." + string(n) + ".v2"
}

// profile returns the profile that the name pins, if it pins one.
func (n name) profile() (string, bool) {
	return strings.CutPrefix(string(n), string(plainName)+"-")
}
