package setup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/internal/configedit"
	"github.com/csbx/csbx/pkg/internal/engine"
	"github.com/csbx/csbx/pkg/internal/kube"
)

const (
	k3sSocket        kube.CRI = "/run/k3s/containerd/containerd.sock"
	containerdSocket kube.CRI = "/run/containerd/containerd.sock"

	pollInterval = time.Second
	// restartPatience is for a containerd that has many pods to recover.
	restartPatience = 3 * time.Minute
)

// containerd is the running daemon of a Kubernetes node.
type containerd struct {
	socket kube.CRI
	loaded kube.Config
	engine engine.Engine
	// program is its executable, and config the file that it loads.
	program, config string
	// owner is the process that a service must restart: containerd, or k3s.
	owner int
	// unit is the systemd service that owner is in, if any.
	unit string
}

// findContainerd returns the containerd that runs a pod. A node may have Docker's too.
func findContainerd(ctx context.Context, host engine.Host, podUID string) (*containerd, error) {
	var faults []error
	for _, socket := range []kube.CRI{k3sSocket, containerdSocket} {
		found, err := socket.HasPod(ctx, podUID)
		if found {
			return inspectContainerd(ctx, host, socket)
		}
		faults = append(faults, err)
	}
	return nil, errors.Join(fmt.Errorf("this pod runs in no containerd at %s or %s, and csbx installs in no other", containerdSocket, k3sSocket), errors.Join(faults...))
}

func inspectContainerd(ctx context.Context, host engine.Host, socket kube.CRI) (d *containerd, err error) {
	d = &containerd{socket: socket}
	if d.loaded, err = socket.Config(ctx); err != nil {
		return nil, err
	}
	if d.owner, err = socket.PID(); err != nil {
		return nil, err
	}
	read := func(name string) string {
		text, readErr := os.ReadFile(fmt.Sprintf("/proc/%d/%s", d.owner, name))
		err = errors.Join(err, readErr)
		return string(text)
	}
	d.program = fmt.Sprintf("/proc/%d/exe", d.owner)
	if socket == k3sSocket {
		d.config = engine.K3sConfig(d.loaded.RootDir)
		d.engine = host.K3s(d.config)
		d.owner, _ = strconv.Atoi(submatch(`(?m)^PPid:\s+(\d+)$`, read("status"))) // With 0, the next read fails.
	} else {
		d.config = configFlag(strings.Split(read("cmdline"), "\x00"))
		d.engine = host.Containerd(d.config)
	}
	d.unit = serviceOf(read("cgroup"))
	return d, err
}

// serviceOf reads a process's cgroup file, of either version.
func serviceOf(cgroups string) string {
	return submatch(`(?m)^\d+:(?:name=systemd)?:.*/([^/\n]+\.service)$`, cgroups)
}

func submatch(pattern, text string) string {
	if match := regexp.MustCompile(pattern).FindStringSubmatch(text); match != nil {
		return match[1]
	}
	return ""
}

// configFlag returns the file that containerd reads with these arguments. A service starts in /.
func configFlag(args []string) string {
	for i, arg := range args {
		name, value, joined := strings.Cut(arg, "=")
		if !slices.Contains([]string{"-c", "--c", "-config", "--config"}, name) {
			continue
		}
		if !joined && i+1 < len(args) {
			value = args[i+1]
		}
		return filepath.Join("/", value)
	}
	return engine.ContainerdConfig
}

// handlerTest says what is wrong with a containerd's handlers and their paths.
type handlerTest func(handlers map[string]string) error

func (n nodeInstaller) allHandlers(handlers map[string]string) error {
	wanted := n.host.Handlers()
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		if handlers[name] != wanted[name] {
			return fmt.Errorf("it lacks csbx's handler %s", name)
		}
	}
	return nil
}

func (n nodeInstaller) noHandlers(handlers map[string]string) error {
	for name, shim := range n.host.Handlers() {
		if handlers[name] == shim {
			return fmt.Errorf("it still has csbx's handler %s", name)
		}
	}
	return nil
}

// reconfigure carries out a plan, and succeeds once the running containerd passes the test.
// If containerd does not come back as it should, it gets its old file again.
func (n nodeInstaller) reconfigure(ctx context.Context, d *containerd, plan engine.Plan, test handlerTest) error {
	topic := d.engine.Name()
	if len(plan.Changes) == 0 {
		if err := test(d.loaded.Handlers); err != nil {
			return fmt.Errorf("%s's file needs no change, but %w; restart %[1]s", topic, err)
		}
		n.say(topic, "nothing to change")
		return nil
	}
	change, rejected := plan.Changes[0], n.builds.path("rejected")
	// The kubelet starts a failed installer again, which must not restart containerd forever.
	if text, err := os.ReadFile(rejected); err == nil && bytes.Equal(text, change.New) {
		return fmt.Errorf("%s has failed with the new %s before; see its log, and remove %s to try again", topic, change.Path, rejected)
	}
	if err := d.vet(ctx, plan.Loaded, test); err != nil {
		return fmt.Errorf("%s is untouched, since %w", change.Path, err)
	}
	obstacle := d.restartable(ctx, change.Path)
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := n.write(topic, change); err != nil {
		return err
	}
	if obstacle != nil {
		return fmt.Errorf("restart %s yourself, since %w", topic, obstacle)
	}

	// Nothing else can mend the node if this stops halfway.
	ctx = context.WithoutCancel(ctx)
	n.say(topic, "restarting %s; pods keep running", d.unit)
	fault := d.restart(ctx, test)
	if fault == nil {
		return nil
	}
	fault = fmt.Errorf("%s has failed with the new %s: %w", topic, change.Path, fault)
	if err := (configedit.Change{Path: change.Path, Old: change.New, New: change.Old}).Apply(); err != nil {
		return errors.Join(fault, err)
	}
	err := d.restart(ctx, func(map[string]string) error { return nil })
	if err == nil {
		n.say(topic, "it runs with its old configuration again")
	}
	return errors.Join(fault, err, os.WriteFile(rejected, change.New, 0o600))
}

// vet has containerd's own program read a configuration, with all that it imports.
func (d *containerd) vet(ctx context.Context, text []byte, test handlerTest) error {
	if len(text) == 0 {
		return nil // That is containerd's default.
	}
	return configedit.Try(d.config, text, func(draft string) error {
		cmd := exec.CommandContext(ctx, d.program, "--config", draft, "config", "dump")
		cmd.Args[0] = "containerd" // k3s is many programs in one file.
		dump, err := output(cmd)
		if err != nil {
			return fmt.Errorf("containerd could not load it: %w", err)
		}
		handlers, err := engine.DumpedHandlers(dump)
		if err != nil {
			return err
		}
		if err := test(handlers); err != nil {
			return fmt.Errorf("an import or an entry of your own overrides the change: %w", err)
		}
		return nil
	})
}

// restartable says why a restart might harm the node, before the file at path is changed.
func (d *containerd) restartable(ctx context.Context, path string) error {
	socket, err := os.Stat(string(d.socket))
	if err != nil {
		return err
	}
	// Going back to an edit that containerd has never loaded might not bring it back.
	if file, err := os.Stat(path); err == nil && file.ModTime().After(socket.ModTime()) {
		return fmt.Errorf("%s has other changes that it has not loaded yet", path)
	}
	// A daemon that this process started would end with the pod.
	if d.unit == "" {
		return errors.New("it is no systemd service")
	}
	shown, err := output(exec.CommandContext(ctx, "systemctl", "show", "--property", "MainPID,KillMode", d.unit))
	switch properties := strings.Fields(string(shown)); {
	case err != nil:
		return err
	case !slices.Contains(properties, fmt.Sprint("MainPID=", d.owner)):
		return fmt.Errorf("it is not the main process of %s", d.unit)
	case !slices.Contains(properties, "KillMode=process"):
		return fmt.Errorf("%s lacks KillMode=process, and would end the node's pods", d.unit)
	}
	return nil
}

func (d *containerd) restart(ctx context.Context, test handlerTest) error {
	limited, cancel := context.WithTimeout(ctx, restartPatience)
	defer cancel()
	// systemd refuses to start a unit that has just failed a few times.
	_ = exec.CommandContext(limited, "systemctl", "reset-failed", d.unit).Run() // The restart tells what is wrong.
	if _, err := output(exec.CommandContext(limited, "systemctl", "restart", d.unit)); err != nil {
		return err
	}
	var loaded kube.Config
	if err := retry(ctx, func() (err error) {
		loaded, err = d.socket.Config(ctx)
		return err
	}); err != nil {
		return err
	}
	return test(loaded.Handlers)
}

// retry is for a server that is starting, which offers no event to wait on.
func retry(ctx context.Context, request func() error) error {
	for deadline := time.Now().Add(restartPatience); ; time.Sleep(pollInterval) {
		if err := request(); err == nil || errors.Is(err, kube.ErrRefused) || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

// output is [exec.Cmd.Output], with the command's complaint in the error.
func output(cmd *exec.Cmd) ([]byte, error) {
	stdout, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, bytes.TrimSpace(exit.Stderr))
	}
	return stdout, err
}
