package shim

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	runc "github.com/containerd/go-runc"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/failure"
)

const (
	runtimeBinary = "csbx-runtime"
	defaultRoot   = "/run/containerd/csbx"

	// Files that the shim keeps in the bundle.
	runtimeFile = "csbx-shim.json"
	configFile  = "csbx.toml"
	logFile     = "log.json"
)

// runtime is how csbx-runtime is called for one container. It is saved in the
// bundle, so that "delete" can make the same call after the shim has died.
type runtime struct {
	Command string   `json:"command"`
	Flags   []string `json:"flags"`
	bundle  string
}

// findRuntime prefers the runtime that was built or installed with this shim.
func findRuntime() (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), runtimeBinary)); err == nil {
			return path, nil
		}
	}
	path, err := exec.LookPath(runtimeBinary)
	if err != nil {
		// Engines would take LookPath's own words to be about the container's command.
		return "", fmt.Errorf("%s is neither beside the shim nor in containerd's PATH; install them together", runtimeBinary)
	}
	return path, nil
}

// globalFlags returns the flags that precede every verb.
func globalFlags(name name, namespace string, opts options) []string {
	flags := []string{"--root", filepath.Join(cmp.Or(opts.root, defaultRoot), namespace)}
	if opts.systemdCgroup {
		flags = append(flags, "--systemd-cgroup")
	}
	if opts.configPath != "" {
		flags = append(flags, "--config", opts.configPath)
	}
	if profile, ok := name.profile(); ok {
		flags = append(flags, "--profile", profile)
	}
	return flags
}

// saveRuntime decides how to call the runtime for a bundle, and records it there.
func saveRuntime(bundle string, name name, namespace string, opts options) (runtime, error) {
	command, err := findRuntime()
	if err != nil {
		return runtime{}, err
	}
	if len(opts.configBody) > 0 {
		opts.configPath = filepath.Join(bundle, configFile)
		if err := os.WriteFile(opts.configPath, opts.configBody, 0o600); err != nil {
			return runtime{}, err
		}
	}
	r := runtime{Command: command, Flags: globalFlags(name, namespace, opts), bundle: bundle}
	data, err := json.Marshal(r)
	if err != nil {
		return runtime{}, err
	}
	return r, os.WriteFile(filepath.Join(bundle, runtimeFile), data, 0o600)
}

func loadRuntime(bundle string) (runtime, error) {
	r := runtime{bundle: bundle}
	data, err := os.ReadFile(filepath.Join(bundle, runtimeFile))
	if err != nil {
		return r, err
	}
	return r, json.Unmarshal(data, &r)
}

// client returns a client for the verbs that csbx-runtime shares with runc.
func (r runtime) client() *runc.Runc {
	return &runc.Runc{
		Command:      r.Command,
		ExtraArgs:    r.Flags,
		Log:          filepath.Join(r.bundle, logFile),
		LogFormat:    runc.JSON,
		PdeathSignal: syscall.SIGKILL,
	}
}

// run runs a verb to its end and copies its output to stdout. Unlike go-runc,
// it keeps a failure's code and the guest's statistics, and does not stall the
// reaper for as long as a stream of events lasts.
func (r runtime) run(ctx context.Context, stdout io.Writer, args ...string) error {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, r.Command, slices.Concat(r.Flags, []string{"--log-format", "json"}, args)...)
	cmd.Stdout, cmd.Stderr = stdout, &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	exits, err := runc.Monitor.StartLocked(cmd)
	if err != nil {
		return err
	}
	status, err := runc.Monitor.Wait(cmd, exits)
	if err != nil {
		return err
	}
	log := failure.ReadLog(stderr.Bytes())
	for _, warning := range log.Warnings {
		logrus.Warn(warning)
	}
	if err := log.Err(status); err != nil {
		return fmt.Errorf("%s %s: %w", runtimeBinary, args[0], err)
	}
	return nil
}
