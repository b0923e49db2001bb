package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/mirror"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// firstUser starts a range above those of logins and user namespaces.
const firstUser = 0x7000_0000

// userFor returns the first of the two uids of the sandbox whose monitor has
// this pid. No process of a sandbox outlives its monitor for long, so no other
// sandbox has them.
func userFor(monitorPID int) int { return firstUser + 2*monitorPID }

// GuestError is the guest's reason for not running a process, in runc's words.
type GuestError struct{ error }

func (e GuestError) Unwrap() error { return e.error }

// Pending is a container that is being created. Its stand-in, and a sandbox that was
// started for it, end on [Pending.Close], or with this process, unless
// [Pending.Commit] came first.
type Pending struct {
	*Member
	placement *Placement
	sandbox   *Sandbox
	standIn   StandIn
	// process is the stand-in: monitor for the first container, and otherwise joiner.
	process *helper.Process
	monitor *monitor.Process
	joiner  *standin.Pending
	// mirror is what the stand-in is to have as its root, if anything.
	mirror *mirror.Mirror
	// unpacked is the directory of the checkpoint's parts, if there is one.
	unpacked string
}

// Begin starts the container's stand-in, in its cgroup on the host, and the VM if
// the container needs one. It does not wait for the guest. Each thing is in the
// saved state before it is made, so that [Member.Leave] can undo a creation that
// was cut off at any point.
func (m *Member) Begin(ctx context.Context, placement *Placement, standIn StandIn) (_ *Pending, err error) {
	c, err := m.cgroup()
	if err != nil {
		return nil, err
	}
	// Before it is recorded, or undoing this would remove another's cgroup.
	if err := c.checkUnused(); err != nil {
		return nil, err
	}
	m.entry.Cgroup.Dirs = c.GetPaths()
	if standIn.Files.Journal, err = report.Create(m.ReportKey(), m.entry.Profile); err != nil {
		return nil, err
	}
	defer standIn.Files.Journal.Close()
	p := &Pending{Member: m, placement: placement, standIn: standIn}
	begin := p.join
	if m.isFirst() {
		begin = p.startSandbox
	}
	if err := begin(ctx); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Pending) join(ctx context.Context) (err error) {
	if p.sandbox, err = p.open(); err != nil {
		return err
	}
	s, launch := p.sandbox, p.sandbox.launch(ctx, p.standIn)
	if p.placement.sidecar {
		launch.Beside = s.Monitor
	}
	// From here on a checkpoint sees this member, and refuses.
	if err := p.makeRoom(ctx); err != nil {
		return err
	}
	if p.joiner, err = standin.Start(p.helperOptions(p.standIn.Start, p.adopt), launch); err == nil {
		p.process = p.joiner.Process
	}
	return err
}

func (p *Pending) startSandbox(ctx context.Context) error {
	entry, err := p.entry.OpenSandbox()
	if err != nil {
		return err
	}
	entry.Sandbox, p.sandbox = *p.placement.sandbox, &Sandbox{entry, p.log}
	entry.Cgroup = p.entry.Cgroup
	files := monitor.Files{Journal: p.standIn.Files.Journal}
	if files.Listener, err = p.sandbox.listen(state.MonitorSocket); err != nil {
		return err
	}
	defer files.Listener.Close()
	if files.FileListener, err = p.sandbox.listen(state.FileServerSocket); err != nil {
		return err
	}
	defer files.FileListener.Close()
	if files.Log, err = p.openLog(); err != nil {
		return err
	}
	defer files.Log.Close()
	if p.monitor, err = monitor.Spawn(p.helperOptions(p.standIn.Start, p.adopt), entry.NetworkNamespace); err != nil {
		return err
	}
	p.process = p.monitor.Process
	config, err := p.monitorConfig(ctx)
	if err != nil {
		return err
	}
	p.log.Debug("phase: monitor started")
	return p.monitor.Configure(config, files)
}

// listen makes a socket for a helper to inherit, so that callers can connect
// at once, and wait in its queue instead of polling.
func (s *Sandbox) listen(name string) (*os.File, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: s.Path(name)})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	return listener.File()
}

// adopt records the stand-in, and puts it in the container's cgroup.
func (p *Pending) adopt(pid int) (err error) {
	if p.entry.StandIn, err = hostproc.Identify(pid); err != nil {
		return err
	}
	if s := p.sandbox; p.isFirst() {
		s.Monitor, s.User, p.entry.User = p.entry.StandIn, userFor(pid), userFor(pid)
		if err := s.SaveFirst(); err != nil {
			return err
		}
	}
	if err := p.entry.SaveFirst(); err != nil {
		return err
	}
	c, err := p.limitedCgroup(p.sandbox)
	if err != nil {
		return err
	}
	return c.enter(pid)
}

func (p *Pending) monitorConfig(ctx context.Context) (config monitor.Config, err error) {
	s, operator := p.sandbox, p.placement.in.Settings
	config = monitor.Config{
		Container: s.ID, Dir: s.Name(), User: s.User, StandIn: p.standIn.Config,
		VMM: operator.VMM, FirecrackerDir: operator.FirecrackerDir, Machine: p.placement.machine, BootTimeout: time.Duration(operator.BootTimeout),
		DiskPath: s.DiskPath, Egress: s.Egress, WallClock: p.placement.Plan.WallClock,
		LogLevel: logrus.InfoLevel, LogJSON: p.log.json,
	}
	if operator.WarmStart {
		config.TemplateDir = operator.TemplateDir()
	}
	if p.placement.in.Checkpoint != nil {
		err = p.unpack(ctx, &config)
	}
	if err == nil && s.DiskPath != "" {
		err = prepareScratchDir(operator.ScratchDir())
	}
	if err == nil && operator.Debug {
		config.LogLevel, config.ConsolePath = logrus.DebugLevel, filepath.Join(operator.ConsoleDir(), s.ID+".log")
		p.log.Debugf("the guest's console is kept in %s", config.ConsolePath)
		err = prepareConsoleDir(operator.ConsoleDir())
	}
	return config, err
}

// CreateInGuest shares the container's files, and has the agent set it up or restore it.
func (p *Pending) CreateInGuest(ctx context.Context, noNewKeyring bool) error {
	limits, err := p.guestResources(p.sandbox.size())
	if err != nil {
		return err
	}
	request, err := p.placement.Plan.Request(limits, profile.Cache(p.placement.in.Settings.FilterDir()))
	if err != nil {
		return err
	}
	request.Container, request.Attachment, request.Joins, request.NoNewKeyring = p.id(), p.standIn.attachment(), p.placement.joins, noNewKeyring
	watched := ctx
	if p.isFirst() {
		if err := p.awaitGuest(ctx); err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	} else {
		// The guest would wait for a stand-in that was killed before it said a word.
		var stop context.CancelFunc
		watched, stop = p.joiner.Watch(ctx)
		defer stop()
	}
	defer p.closeMirror()
	if err = p.create(watched, request); err == nil {
		err = p.showMirror(watched)
	}
	if errors.Is(err, protocol.ErrNotRunning) || errors.Is(err, protocol.ErrNoAnswer) || err != nil && watched.Err() != nil {
		return p.explain(ctx, err)
	}
	return err
}

func (p *Pending) awaitGuest(ctx context.Context) error {
	revision, err := p.monitor.AwaitGuest()
	if err != nil {
		return p.explainRestore(ctx, err)
	}
	return p.sandbox.Locked(ctx, func() error {
		p.sandbox.Revision = revision
		return p.sandbox.Save()
	})
}

func (p *Pending) makeRoom(ctx context.Context) error {
	return p.sandbox.locked(ctx, func() error { return p.sandbox.makeRoom(ctx, p.entry.ID, memoryOf(p.entry.Resources)) })
}

func (p *Pending) create(ctx context.Context, request protocol.CreateRequest) error {
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	if p.isFirst() {
		if err := p.makeRoom(ctx); err != nil {
			return err
		}
	}
	if err := p.raiseKernelLimits(ctx); err != nil {
		return err
	}
	files, err := p.sandbox.dialFileServer(ctx)
	if err != nil {
		return err
	}
	defer files.Close()
	if p.placement.in.Checkpoint != nil {
		return p.restore(ctx, files, request)
	}
	if err := request.Confinement.FitTo(p.sandbox.Revision); err != nil {
		return err
	}
	root, err := p.share(ctx, files, &request)
	if err != nil {
		return err
	}
	p.log.Debug("phase: files exported")
	warnings, err := ask(ctx, p.Member, protocol.Create, request)
	if err != nil {
		return GuestError{err}
	}
	p.log.fromGuest(warnings)
	for i, socket := range p.placement.Plan.Sockets {
		if err := p.forwardSocket(ctx, i, socket.Path); err != nil {
			return fmt.Errorf("forward the host socket %s: %w", socket.Path, err)
		}
	}
	if p.placement.Plan.SealRoot {
		return files.Seal(ctx, root)
	}
	return nil
}

// raiseKernelLimits gives the guest at least the limits that the host's kernel
// has now. A template or a checkpoint has those of another time, or host.
func (p *Pending) raiseKernelLimits(ctx context.Context) error {
	refused, err := call(ctx, p.sandbox, protocol.RaiseKernelLimits, protocol.ReadKernelLimits(protocol.SysctlDir))
	if errors.Is(err, protocol.ErrUnsupported) {
		p.Note("the guest is of an older csbx, and keeps its own kernel limits, such as vm.max_map_count")
		return nil
	}
	for _, line := range refused.Lines {
		p.Note(line)
	}
	return err
}

// explain gives the stand-in's reason for a sandbox that could not be reached.
// The report that holds it is discarded with a container that was not created.
func (p *Pending) explain(ctx context.Context, err error) error {
	if !p.Ended(ctx) {
		return err
	}
	if ended, err := report.ReadDraft(p.ReportKey()); err == nil && ended.Outcome == report.Lost {
		return errors.New(ended.Verdict)
	}
	return errors.New("the container's process on the host died; see the host's kernel log for an OOM kill")
}

// Commit lets the container outlive this process. Only now does its report
// replace that of an earlier container of the same id.
func (p *Pending) Commit() error {
	err := report.Publish(p.ReportKey())
	if err == nil {
		p.process.Commit()
	}
	return err
}

// Close ends a creation, committed or not.
func (p *Pending) Close() {
	if p.process != nil {
		p.process.Close()
	}
	if p.sandbox != nil {
		p.sandbox.Close()
	}
}
