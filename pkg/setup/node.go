package setup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/configedit"
	"github.com/csbx/csbx/pkg/internal/engine"
	"github.com/csbx/csbx/pkg/internal/kube"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/thread"
)

// NodeOptions make [Install] work from a privileged pod that shares its node's pids.
// It then copies csbx to the node, checks it there, configures and restarts the
// containerd that runs the pod, and labels the node with the outcome.
type NodeOptions struct {
	Name, PodUID string
	// Settings are lines for csbx's configuration file.
	Settings string
}

// The operator sets wantLabel, and the RuntimeClasses select by stateLabel.
const (
	wantLabel  = "io.csbx.install"
	stateLabel = "io.csbx.state"
)

type nodeState string

const (
	nodeReady    nodeState = "ready"
	nodeFailed   nodeState = "failed"
	nodeRemoving nodeState = "removing"
	nodeRemoved  nodeState = "removed"
)

const nodeLock = "/run/csbx-install.lock"

type nodeInstaller struct {
	*installer
	builds buildStore
	object *kube.Node
}

func (i *installer) runOnNode(ctx context.Context) (err error) {
	if i.DryRun || i.Default || i.VMM != "" {
		return errors.New("--node takes no --dry-run, --default or --vmm")
	}
	n := nodeInstaller{installer: i, builds: nodeDir}
	if n.object, err = kube.OpenNode(i.Node.Name); err != nil {
		return err
	}
	image, err := os.OpenRoot(filepath.Dir(i.host.BinDir))
	if err != nil {
		return err
	}
	defer image.Close()
	// From here on, paths and CA certificates are the node's.
	if err := errors.Join(unix.Chroot("/proc/1/root"), os.Chdir("/"), os.Setenv("PATH", strings.Join(engine.DaemonPath, ":"))); err != nil {
		return fmt.Errorf("enter the node, which takes privileged and hostPID: %w", err)
	}
	unix.Umask(0o022)
	i.host = engine.Host{Root: "/", BinDir: n.builds.current().binDir()}

	// The pod that this one replaces may still be at work.
	lock, err := os.Create(nodeLock)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return os.NewSyscallError("flock", err)
	}
	// A pod that is deleted stops between two steps, and takes nothing back.
	ctx, stop := signal.NotifyContext(ctx, unix.SIGTERM)
	defer stop()
	if i.Undo {
		return n.remove(ctx)
	}
	err = n.install(ctx, image.FS())
	switch {
	case ctx.Err() != nil:
		return errors.Join(err, ctx.Err())
	case err == nil || n.stillWorks(ctx):
		return errors.Join(err, n.label(ctx, nodeReady))
	default:
		return errors.Join(err, n.label(ctx, nodeFailed))
	}
}

// label sets the node's state, unless the operator has changed their mind.
func (n nodeInstaller) label(ctx context.Context, state nodeState) error {
	label, wanted := kube.Label{Key: stateLabel, Value: string(state)}, kube.Label{Key: wantLabel, Value: fmt.Sprint(!n.Undo)}
	// On k3s, the API server may have restarted with containerd.
	if err := retry(ctx, func() error { return n.object.SetLabel(ctx, label, wanted) }); err != nil {
		return fmt.Errorf("label the node %s: %w", state, err)
	}
	n.say("node", "%s is %s", n.Node.Name, state)
	return nil
}

// install changes nothing that pods use before the new build and settings have passed check.
func (n nodeInstaller) install(ctx context.Context, image fs.FS) error {
	d, err := findContainerd(ctx, n.host, n.Node.PodUID)
	if err != nil {
		return err
	}
	if err := n.refuseOtherInstallation(d); err != nil {
		return err
	}
	if err := n.builds.create(filepath.Dir(settings.DefaultFile), filepath.Dir(d.config), settings.DefaultDataDir); err != nil {
		return err
	}
	next, err := n.builds.add(image)
	if err != nil {
		return err
	}
	if err := errors.Join(n.try(ctx, next), ctx.Err()); err != nil {
		return err
	}
	change, err := nodeSettings(n.settingsFile(), n.Node.Settings, n.host.BinDir)
	if err != nil {
		return err
	}
	// The build goes first, since the old one may not know a new setting.
	if err := n.builds.choose(next); err != nil {
		return err
	}
	n.say("csbx", "new pods use %s", next)
	if err := n.write("csbx", change); err != nil {
		return err
	}
	plan, err := d.engine.Register(false)
	if err != nil {
		return err
	}
	return n.reconfigure(ctx, d, plan, n.allHandlers)
}

// refuseOtherInstallation keeps the entries of a csbx that was installed by hand from being replaced.
func (n nodeInstaller) refuseOtherInstallation(d *containerd) error {
	const remedy = "run its `csbx-runtime install --undo`, remove any entries of your own, and restart containerd"
	for name, shim := range n.host.Handlers() {
		if path, ok := d.loaded.Handlers[name]; ok && path != shim {
			return fmt.Errorf("containerd has the handler %s of another installation; %s", name, remedy)
		}
	}
	undo, err := configedit.SetBlock(n.settingsFile(), "")
	if err == nil && undo.Needed() && !n.builds.current().exists() {
		return fmt.Errorf("%s has the settings of another installation; %s", undo.Path, remedy)
	}
	return err
}

// nodeSettings plans to make the cluster's settings csbx's block of the file at path.
// Firecracker is in binDir, unless the operator has named a directory.
func nodeSettings(path, lines, binDir string) (configedit.Change, error) {
	change, err := configedit.Read(path)
	if err != nil {
		return change, err
	}
	own, err := configedit.ParseTOML(path, change.Old)
	if err != nil {
		return change, err
	}
	cluster, err := configedit.ParseTOML("the ConfigMap's config.toml", []byte(lines))
	if err != nil {
		return change, err
	}
	if cluster.HasBlock() {
		return change, errors.New("the ConfigMap's config.toml has the comments BEGIN csbx and END csbx; remove them")
	}
	for _, key := range cluster.Keys() {
		if own.Has(key) {
			return change, fmt.Errorf("%s: the ConfigMap sets %s too; remove one of the two", own.Place(key), key)
		}
	}
	if lines != "" && !strings.HasSuffix(lines, "\n") {
		lines += "\n"
	}
	if !own.Has("firecracker_dir") && !cluster.Has("firecracker_dir") {
		lines = fmt.Sprintf("firecracker_dir = %q\n", binDir) + lines
	}
	return configedit.SetBlock(path, lines)
}

// try gives a build its Firecracker, and checks it with the settings that it will have.
func (n nodeInstaller) try(ctx context.Context, b build) error {
	change, err := nodeSettings(n.settingsFile(), n.Node.Settings, b.binDir())
	if err != nil {
		return err
	}
	return configedit.Try(change.Path, change.New, func(draft string) error {
		s, err := settings.Load(settings.Flags{File: draft}, func(string) string { return "" })
		if err != nil {
			return errors.New(strings.ReplaceAll(err.Error(), draft, change.Path+" with the ConfigMap's settings"))
		}
		if s.FirecrackerDir == b.binDir() {
			if err := n.provideVMM(ctx, s); err != nil {
				return err
			}
		}
		return n.check(b, "--config", draft)
	})
}

// check runs a build's check as containerd would run its shim: in the node's
// namespaces, and without the pod's environment.
func (n nodeInstaller) check(b build, flags ...string) error {
	cmd := exec.Command(filepath.Join(b.binDir(), "csbx-runtime"), append(flags, "check")...)
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{"PATH=" + os.Getenv("PATH")}, n.Output, n.Output
	err := thread.Dispose(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		first, err := unix.PidfdOpen(1, 0)
		if err != nil {
			return os.NewSyscallError("pidfd_open", err)
		}
		defer unix.Close(first)
		if err := unix.Setns(first, unix.CLONE_NEWNS|unix.CLONE_NEWCGROUP); err != nil {
			return os.NewSyscallError("setns", err)
		}
		return cmd.Run()
	})
	if err != nil {
		return fmt.Errorf("check has failed on this node: %w", err)
	}
	return nil
}

// stillWorks tells whether a node on which an upgrade has failed can go on with what it has.
func (n nodeInstaller) stillWorks(ctx context.Context) bool {
	d, err := findContainerd(ctx, n.host, n.Node.PodUID)
	if err != nil || n.allHandlers(d.loaded.Handlers) != nil || !n.builds.current().exists() {
		return false
	}
	n.say("csbx", "the upgrade has failed; checking what the node has now")
	return n.check(n.builds.current()) == nil
}

// remove takes all out again, once no pod needs csbx's programs to be stopped.
func (n nodeInstaller) remove(ctx context.Context) error {
	if err := n.label(ctx, nodeRemoving); err != nil {
		return err
	}
	if n.builds.current().exists() {
		if err := n.unregister(ctx); err != nil {
			return err
		}
	}
	if err := n.builds.remove(); err != nil {
		return err
	}
	return n.label(ctx, nodeRemoved)
}

func (n nodeInstaller) unregister(ctx context.Context) error {
	awaitPods := func() error {
		return n.builds.awaitUnused(ctx, func() { n.say("csbx", "waiting for the node's csbx pods to end") })
	}
	if err := awaitPods(); err != nil {
		return err
	}
	d, err := findContainerd(ctx, n.host, n.Node.PodUID)
	if err != nil {
		return err
	}
	plan, err := d.engine.Unregister()
	if err != nil {
		return err
	}
	if err := n.reconfigure(ctx, d, plan, n.noHandlers); err != nil {
		return err
	}
	// One that was scheduled already may have started meanwhile.
	if err := awaitPods(); err != nil {
		return err
	}
	change, err := configedit.SetBlock(n.settingsFile(), "")
	if err != nil {
		return err
	}
	if err := n.write("csbx", change); err != nil {
		return err
	}
	return errors.Join(configedit.RemoveBackups(filepath.Dir(d.config)), os.RemoveAll(change.BackupPath()))
}

// write makes a change. The backup stays the file as it was without csbx's block.
func (n nodeInstaller) write(topic string, change configedit.Change) error {
	if !change.Needed() {
		return nil
	}
	if !n.Undo {
		own, err := configedit.WithLines(change.Path, change.Old, "")
		if err != nil {
			return err
		}
		change.Generated = !bytes.Equal(own, change.Old)
		return n.apply(topic, change)
	}
	// The block has ended a last line that had no end.
	if backup, err := os.ReadFile(change.BackupPath()); err == nil && string(change.New) == string(backup)+"\n" {
		change.New = backup
	}
	return n.apply(topic, change)
}
