package monitor

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/network/egress"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// The names under which the runtime must call [Main] and fileserver.Main.
const (
	ProgramName           = "csbx-monitor"
	FileServerProgramName = "csbx-fileserver"
)

// Config describes a sandbox.
type Config struct {
	Container string
	StandIn   standin.Config
	// Dir is the container's state folder.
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
	// Creator is the pid of the process that calls [Pending.Configure], which sets it.
	Creator int
	// WallClock is the first container's limit, which the guest enforces.
	WallClock time.Duration

	LogLevel logrus.Level
	LogJSON  bool
}

// Egress is going away.
type Egress = egress.Config

// Files are what a monitor inherits, besides the container's stdio.
type Files struct {
	// Listener is the monitor's socket, and FileListener the file server's.
	Listener, FileListener *os.File
	Journal, Log           *os.File
}

const (
	setUpFD = 3 + iota
	listenerFD
	fileListenerFD
	journalFD
	logFD
)

// setUpResult is the monitor's answer to its Config, and to [Start].
type setUpResult struct {
	protocol.Error
	Guest
}

// Guest describes one that has started.
type Guest struct {
	Revision protocol.Revision `json:"revision"`
}

func resultOf(err error) setUpResult {
	if err == nil {
		return setUpResult{}
	}
	failure := protocol.ErrorOf(err)
	failure.Message = fmt.Sprintf("%.8192s", failure.Message)
	return setUpResult{Error: failure}
}

func (r setUpResult) err() error {
	if r.Message == "" {
		return nil
	}
	return r.Error
}

// Pending is a monitor whose container is still being created. It ends by
// itself if its creator dies before [Pending.Commit].
type Pending struct {
	Cmd *exec.Cmd
	// Guest is set by [Pending.AwaitGuest].
	Guest
	setUp *os.File
}

// Prepare returns a monitor's command, for the caller to give it stdio and
// start it. It does nothing until [Pending.Configure], so that it can be put
// in its cgroup first.
func Prepare(files Files, newNetwork bool) (*Pending, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	flags := uintptr(unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS)
	if newNetwork {
		flags |= unix.CLONE_NEWNET
	}
	return &Pending{
		setUp: os.NewFile(uintptr(pair[0]), "set-up"),
		Cmd: &exec.Cmd{
			Path: "/proc/self/exe", Args: []string{ProgramName}, Dir: "/",
			Env:         []string{"GOMAXPROCS=2", "PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin"},
			ExtraFiles:  []*os.File{os.NewFile(uintptr(pair[1]), "set-up"), files.Listener, files.FileListener, files.Journal, files.Log},
			SysProcAttr: &syscall.SysProcAttr{Cloneflags: flags},
		},
	}, nil
}

// Configure sets a started monitor to work.
func (p *Pending) Configure(config Config) error {
	p.Cmd.ExtraFiles[0].Close()
	config.Creator = os.Getpid()
	return json.NewEncoder(p.setUp).Encode(config)
}

// AwaitGuest returns when the guest takes calls.
func (p *Pending) AwaitGuest() error {
	result, err := protocol.Read[setUpResult](p.setUp)
	if err != nil {
		return errors.New("the sandbox's monitor died while it started the VM; see the host's kernel log for an OOM kill")
	}
	p.Guest = result.Guest
	return result.err()
}

// Commit lets the monitor outlive its creator.
func (p *Pending) Commit() {
	// A monitor that is gone already leaves a stopped container, as it would a moment later.
	_, _ = p.setUp.Write([]byte{0})
}

// Close ends the monitor, unless it was committed.
func (p *Pending) Close() {
	p.Cmd.ExtraFiles[0].Close()
	p.setUp.Close()
}

// inheritance is the monitor's side of [Pending].
type inheritance struct {
	config       Config
	stdio        standin.Stdio
	setUp        *os.File
	listener     net.Listener
	fileListener *os.File
	journal      *os.File
}

func inherit() (*inheritance, error) {
	if os.Getpid() != 1 {
		return nil, errors.New("it is not PID 1")
	}
	for fd := setUpFD; fd <= logFD; fd++ {
		unix.CloseOnExec(fd)
	}
	i := &inheritance{
		setUp:        os.NewFile(setUpFD, "set-up"),
		fileListener: os.NewFile(fileListenerFD, "file-listener"),
		journal:      os.NewFile(journalFD, "journal"),
	}
	listener := os.NewFile(listenerFD, "listener")
	defer listener.Close()
	var err error
	if i.listener, err = net.FileListener(listener); err != nil {
		return nil, err
	}
	if i.stdio, err = standin.TakeStdio(); err != nil {
		return nil, err
	}
	if err := json.NewDecoder(i.setUp).Decode(&i.config); err != nil {
		return nil, err
	}
	logrus.SetOutput(os.NewFile(logFD, "log"))
	logrus.SetLevel(i.config.LogLevel)
	logrus.SetFormatter(&logrus.TextFormatter{TimestampFormat: time.RFC3339Nano})
	if i.config.LogJSON {
		logrus.SetFormatter(&logrus.JSONFormatter{TimestampFormat: time.RFC3339Nano})
	}
	return i, nil
}

func (i *inheritance) reportSetUp(guest Guest, err error) {
	result := resultOf(err)
	result.Guest = guest
	// If the creator is gone, exitUnlessCommitted sees it.
	_ = protocol.Write(i.setUp, result)
}

func (i *inheritance) exitUnlessCommitted() {
	for next := []byte{'\n'}; next[0] != 0; {
		if _, err := i.setUp.Read(next); err != nil {
			os.Exit(standin.StatusLost)
		}
	}
	i.setUp.Close()
}
