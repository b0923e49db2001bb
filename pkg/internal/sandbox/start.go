package sandbox

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/state"
)

// firstUser starts a range above those of logins and user namespaces.
const firstUser = 0x7000_0000

// userFor returns the first of the two uids of the sandbox whose monitor has
// this pid. No process of a sandbox outlives its monitor for long, so no other
// sandbox has them.
func userFor(monitorPID int) int { return firstUser + 2*monitorPID }

// Arrival is a container on its way into its sandbox. Its stand-in, and a sandbox
// that was started for it, end on [Arrival.Close], or with this process, unless
// [Arrival.Commit] came first.
type Arrival struct {
	sandbox *Sandbox
	place   *Place
	// Its stand-in is a monitor, or a member's if the sandbox was there already.
	monitor *monitor.Pending
	member  *standin.Pending
}

// Arrive starts the container's stand-in, in its cgroup on the host, and the
// VM if the container needs one. It does not wait for the guest. Each thing is
// in the saved state before it is made, so that [Sandbox.Leave] can undo an
// arrival that was cut off at any point.
func (s *Sandbox) Arrive(ctx context.Context, place *Place, standIn StandIn) (_ *Arrival, err error) {
	cgroup, _, err := s.cgroup()
	if err != nil {
		return nil, err
	}
	// Before it is recorded, or undoing this would remove another's cgroup.
	if err := checkUnused(cgroup); err != nil {
		return nil, err
	}
	s.entry.Cgroup.Dirs = cgroup.GetPaths()
	journal, err := report.Create(s.ReportKey(), s.entry.Profile)
	if err != nil {
		return nil, err
	}
	defer journal.Close()
	a := &Arrival{sandbox: s, place: place}
	if s.entry.VM == nil {
		err = a.join(ctx, standIn, journal)
	} else {
		err = a.start(ctx, standIn, journal)
	}
	if err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

func (a *Arrival) join(ctx context.Context, standIn StandIn, journal *os.File) (err error) {
	standIn.Files.Journal = journal
	if a.place.sidecar {
		if err := a.sandbox.makeRoom(ctx, memoryOf(a.sandbox.entry.Resources)); err != nil {
			return err
		}
		standIn.Start = beside(a.place.owner, standIn.Start)
	}
	if a.member, err = a.sandbox.startStandIn(ctx, standIn); err != nil {
		return err
	}
	return a.sandbox.adopt(a.member.Cmd.Process.Pid)
}

func (a *Arrival) start(ctx context.Context, standIn StandIn, journal *os.File) (err error) {
	s := a.sandbox
	files := monitor.Files{Journal: journal, Log: s.log.file}
	var listenErr, fileListenErr, logErr error
	files.Listener, listenErr = s.listen(state.MonitorSocket)
	defer files.Listener.Close()
	files.FileListener, fileListenErr = s.listen(state.FileServerSocket)
	defer files.FileListener.Close()
	if files.Log == nil {
		files.Log, logErr = s.entry.OpenLog()
		defer files.Log.Close()
	}
	if err := errors.Join(listenErr, fileListenErr, logErr); err != nil {
		return err
	}
	namespace := s.entry.VM.NetworkNamespace
	if a.monitor, err = monitor.Prepare(files, namespace == ""); err != nil {
		return err
	}
	pid, err := s.spawn(a.monitor.Cmd, standIn, namespace)
	if err != nil {
		return err
	}
	s.entry.User = userFor(pid)
	if err := s.adopt(pid); err != nil {
		return err
	}
	return a.configure(ctx, standIn)
}

// listen makes a socket for a helper to inherit, so that callers can connect
// at once, and wait in its queue instead of polling.
func (s *Sandbox) listen(name string) (*os.File, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: s.entry.Path(name)})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	return listener.File()
}

// adopt records the first stand-in, and puts it in the container's cgroup.
func (s *Sandbox) adopt(pid int) (err error) {
	if s.entry.StandIn, err = hostproc.Identify(pid); err != nil {
		return err
	}
	if err := s.entry.SaveFirst(); err != nil {
		return err
	}
	return s.enterCgroup(pid)
}

// configure sets the monitor to work.
func (a *Arrival) configure(ctx context.Context, standIn StandIn) error {
	s, operator, vm := a.sandbox, a.place.settings, a.sandbox.entry.VM
	config := monitor.Config{
		Container: s.entry.ID, Dir: s.entry.Dir(), User: s.entry.User, StandIn: standIn.Config,
		VMM: operator.VMM, FirecrackerDir: operator.FirecrackerDir, Machine: a.place.machine, BootTimeout: time.Duration(operator.BootTimeout),
		DiskPath: vm.DiskPath, Egress: monitor.Egress(vm.Egress), WallClock: a.place.plan.WallClock,
		LogLevel: logrus.InfoLevel, LogJSON: s.log.json,
	}
	if operator.WarmStart {
		config.TemplateDir = operator.TemplateDir()
	}
	if a.place.image != nil {
		if err := a.place.unpack(ctx, &config); err != nil {
			return err
		}
	}
	if vm.DiskPath != "" {
		if err := prepareScratchDir(operator.ScratchDir()); err != nil {
			return err
		}
	}
	if operator.Debug {
		config.LogLevel, config.ConsolePath = logrus.DebugLevel, filepath.Join(operator.ConsoleDir(), s.entry.ID+".log")
		if err := prepareConsoleDir(operator.ConsoleDir()); err != nil {
			return err
		}
		s.log.Debugf("the guest's console is kept in %s", config.ConsolePath)
	}
	s.log.Debug("phase: monitor started")
	return a.monitor.Configure(config)
}

// AwaitGuest returns when the guest takes calls.
func (a *Arrival) AwaitGuest(ctx context.Context) error {
	if a.monitor == nil {
		return nil
	}
	if err := a.monitor.AwaitGuest(); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	a.sandbox.entry.VM.Revision = a.monitor.Revision
	return nil
}

// Commit lets the container outlive this process. Only now does its report
// replace that of an earlier container of the same id.
func (a *Arrival) Commit() error {
	if err := report.Publish(a.sandbox.ReportKey()); err != nil {
		return err
	}
	if a.monitor != nil {
		a.monitor.Commit()
	} else {
		a.member.Commit()
	}
	return nil
}

// Close ends an arrival, committed or not.
func (a *Arrival) Close() {
	if a.monitor != nil {
		a.monitor.Close()
	}
	a.member.Close()
}
