package monitor

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

var program = helper.Register(helper.Monitor, run)

// Config describes a sandbox.
type Config struct {
	Container string
	StandIn   standin.Config
	// Dir is the container's state directory.
	Dir string
	// User is the monitor's uid and gid, and the next one is the VMM's.
	User int

	VMM            settings.VMM
	FirecrackerDir string
	Machine        vmm.Machine
	BootTimeout    time.Duration
	// TemplateDir is empty for a cold boot.
	TemplateDir string
	// CheckpointDir, if set, holds an unpacked one to restore in place of either.
	CheckpointDir string
	// DiskPath is where to make the scratch disk, if Machine has one.
	DiskPath string
	// ConsolePath is where to keep the guest's console, if anywhere.
	ConsolePath string

	Egress egress.Config
	// Creator is the pid of the process that calls [Process.Configure], which sets it.
	Creator int
	// WallClock is the first container's limit, which the guest enforces.
	WallClock time.Duration

	LogLevel logrus.Level
	LogJSON  bool
}

// Files are what a monitor inherits, besides the container's stdio.
type Files struct {
	// Listener is the monitor's socket, and FileListener the file server's.
	Listener, FileListener *os.File
	Journal, Log           *os.File
}

// result is the monitor's answer to its Config, and to requests on its socket.
type result struct {
	protocol.Error
	// Revision is the guest's, and comes only in the first.
	Revision protocol.Revision `json:"revision,omitzero"`
}

func resultOf(err error) result {
	if err == nil {
		return result{}
	}
	failure := protocol.ErrorOf(err)
	failure.Message = fmt.Sprintf("%.8192s", failure.Message)
	return result{Error: failure}
}

func (r result) err() error {
	if r.Message == "" {
		return nil
	}
	return r.Error
}

// awaitResult reads the answer to a request on a monitor's socket.
func awaitResult(conn io.Reader) error {
	answer, err := protocol.Read[result](conn)
	if err != nil {
		return fmt.Errorf("the sandbox's monitor did not answer: %w", err)
	}
	return answer.err()
}

// Process is a monitor whose container is still being created. It ends by itself if
// its creator dies, or calls Close, before Commit.
type Process struct{ *helper.Process }

// Spawn starts a monitor in the network namespace at a path, or with "" in a new one.
// It does nothing until [Process.Configure].
func Spawn(options helper.Options, namespace string) (_ *Process, err error) {
	if namespace != "" {
		if options.Network, err = os.Open(namespace); err != nil {
			return nil, fmt.Errorf("open the network namespace: %w", err)
		}
		defer options.Network.Close()
	}
	options.Env = []string{"PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin"}
	process, err := program.Spawn(options)
	if err != nil {
		return nil, err
	}
	return &Process{process}, nil
}

// Configure sets the monitor to work.
func (p *Process) Configure(config Config, files Files) error {
	config.Creator = os.Getpid()
	return program.Configure(p.Process, config, helper.Files{
		helper.Listener: {files.Listener}, helper.FileListener: {files.FileListener}, helper.Journal: {files.Journal}, helper.Log: {files.Log},
	})
}

// AwaitGuest returns the guest's revision, once it takes calls.
func (p *Process) AwaitGuest() (protocol.Revision, error) {
	answer, err := protocol.Read[result](p.Link)
	if err != nil {
		return 0, errors.New("the sandbox's monitor died while it started the VM; see the host's kernel log for an OOM kill")
	}
	return answer.Revision, answer.err()
}

func (c Config) logTo(file *os.File) {
	logrus.SetOutput(file)
	logrus.SetLevel(c.LogLevel)
	logrus.SetFormatter(&logrus.TextFormatter{TimestampFormat: time.RFC3339Nano})
	if c.LogJSON {
		logrus.SetFormatter(&logrus.JSONFormatter{TimestampFormat: time.RFC3339Nano})
	}
}
