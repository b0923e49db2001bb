package setup

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/internal/hostbundle"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/thread"
)

// trial starts real containers, through csbx-runtime. Nothing less tells whether
// KVM works: some hosts have one that makes VMs, and cannot run a stock kernel.
type trial struct {
	runtime  string
	options  container.Options
	settings *settings.Settings
}

// trialRun is a container that has run to its end.
type trialRun struct {
	output   []byte
	warnings []string
	elapsed  time.Duration
}

// boot runs a command in a freshly booted VM, under a profile.
func (t trial) boot(ctx context.Context, name string) Result {
	id := trialID()
	run, err := t.run(ctx, id, t.settings.QuickBootTimeout(), "--warm-start=false", "do", "--name", id, "--", "uname", "-r")
	return outcome(name, fmt.Sprintf("booted Linux %s and ran a command in %v", bytes.TrimSpace(run.output), run.elapsed), err)
}

// warmStart runs a container that has no limits, and so gets the default VM.
// The template stays, for the first real container.
func (t trial) warmStart(ctx context.Context, name string) Result {
	var run trialRun
	err := thread.Dispose(func() (err error) {
		id, bundle := trialID(), filepath.Join(t.settings.DataDir, "do")
		if err = hostbundle.EnterEmpty(bundle); err == nil {
			run, err = t.run(ctx, id, time.Duration(t.settings.BootTimeout), "--warm-start=true", "run", "--bundle", bundle, id)
		}
		return err
	})
	// A sandbox that cannot be restored says so, and boots.
	if err == nil && len(run.warnings) > 0 {
		return Result{Name: name, Status: Warning, Detail: strings.Join(run.warnings, "; "),
			Remedy: fmt.Sprintf("see that %s has room, or set warm_start = false", t.settings.TemplateDir())}
	}
	return outcome(name, fmt.Sprintf("restored a VM of the default size and ran a command in %v", run.elapsed), err)
}

func trialID() string { return "check-" + strings.ToLower(rand.Text()[:10]) }

// run calls a verb that runs the container id, and removes all that is left of that.
func (t trial) run(ctx context.Context, id string, bootTimeout time.Duration, args ...string) (run trialRun, err error) {
	// The boot has its own deadline. This one is for a guest that hangs later.
	deadline := bootTimeout + 5*time.Minute
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	fd, err := unix.MemfdCreate("log", unix.MFD_CLOEXEC)
	if err != nil {
		return run, os.NewSyscallError("memfd_create", err)
	}
	// It has no name of its own, so a check that is killed leaves no file.
	logFile := os.NewFile(uintptr(fd), fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd))
	defer logFile.Close()
	global := []string{
		"--root", cmp.Or(t.options.Root, container.DefaultRoot), "--config", t.options.ConfigFile, "--vmm", string(t.settings.VMM),
		fmt.Sprintf("--debug=%t", t.options.Debug), "--log", logFile.Name(), "--log-format", "json",
	}
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, t.runtime, slices.Concat(global, args)...)
	cmd.Env = append(os.Environ(), "CSBX_BOOT_TIMEOUT="+bootTimeout.String())
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, time.Second
	started := time.Now()
	if err := cmd.Run(); cmd.ProcessState == nil {
		return run, err
	}
	elapsed := time.Since(started).Round(10 * time.Millisecond)
	logged, err := os.ReadFile(logFile.Name())
	log := failure.ReadLog(append(logged, stderr.Bytes()...))
	err = errors.Join(err, exec.Command(t.runtime, slices.Concat(global, []string{"delete", "--force", id})...).Run(), report.Discard(t.settings.ReportDir(), id))

	if fault := log.Err(cmd.ProcessState.ExitCode()); fault != nil {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			fault = fmt.Errorf("the guest did not finish a command within %v", deadline)
		}
		return run, failure.WithRemedy(fault, "run check with --debug, and read the guest's console in "+t.settings.ConsoleDir())
	}
	return trialRun{output: stdout.Bytes(), warnings: log.Warnings, elapsed: elapsed}, err
}
