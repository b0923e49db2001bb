package setup

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/internal/engine"
	"github.com/csbx/csbx/pkg/internal/preflight"
	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm/qemu"
)

const emulationWarning = "emulation is slow, and is not a security boundary; use Firecracker for code that you do not trust"

// Status is the outcome of one check.
type Status string

// The outcomes. Only Failed means that containers cannot start.
const (
	Passed  Status = "ok"
	Warning Status = "warn"
	Failed  Status = "fail"
	Skipped Status = "skip"
)

// Result is the outcome of one check.
type Result struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	// Remedy says what to do about a warning or a failure.
	Remedy string `json:"remedy,omitempty"`
}

// outcome relies on csbx's errors reading "fault; remedy".
func outcome(name, found string, err error) Result {
	if err == nil {
		return Result{Name: name, Status: Passed, Detail: found}
	}
	fault, remedy, _ := strings.Cut(strings.ReplaceAll(err.Error(), "\n", "; "), "; ")
	return Result{Name: name, Status: Failed, Detail: fault, Remedy: remedy}
}

func warning(name, message string) Result {
	result := outcome(name, "", errors.New(message))
	result.Status = Warning
	return result
}

func loadSettings(o container.Options) (*settings.Settings, error) {
	return settings.Load(settings.Flags{
		File: o.ConfigFile, VMM: settings.VMM(o.VMM), Profile: o.Profile, AllowEgress: o.AllowEgress, Debug: o.Debug,
	}, os.Getenv)
}

// GuestRelease returns the version of the kernel that guests boot.
func GuestRelease(options container.Options) (string, error) {
	s, err := loadSettings(options)
	if err != nil {
		return "", err
	}
	kernel, _, err := s.GuestFiles()
	if err != nil {
		return "", err
	}
	return preflight.KernelRelease(kernel)
}

// Check tries all that csbx needs from the host, and yields each result as it
// comes. It boots a guest through the calling program, which is csbx-runtime.
func Check(ctx context.Context, options container.Options) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		self, selfErr := os.Executable()
		s, err := loadSettings(options)
		if err == nil {
			err = errors.Join(selfErr, preflight.Policy(s))
		}
		if err != nil {
			yield(outcome("configuration", "", err))
			return
		}
		needs := slices.Concat([]Result{outcome("configuration", "the VMM is "+string(s.VMM), nil)}, checkVMM(s), checkHost(s))
		for _, result := range needs {
			if !yield(result) {
				return
			}
		}
		boot := Result{Name: "kvm", Status: Skipped, Detail: "no boot is tried until the failures above are mended"}
		if s.VMM == settings.QEMU {
			boot.Name = "boot"
		} else if kvm, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0); err == nil {
			kvm.Close()
		} else {
			boot = outcome("kvm", "", fmt.Errorf("%w; run as root, turn on virtualization (nested, in a VM), and load kvm_intel or kvm_amd", err))
		}
		if boot.Status == Skipped && !slices.ContainsFunc(needs, func(r Result) bool { return r.Status == Failed }) {
			found, err := bootGuest(ctx, self, options, s)
			boot = outcome(boot.Name, found, err)
		}
		for _, result := range append([]Result{boot}, checkEngines(engine.LocalHost(filepath.Dir(self)))...) {
			if !yield(result) {
				return
			}
		}
	}
}

func checkVMM(s *settings.Settings) []Result {
	if s.VMM == settings.QEMU {
		if _, err := qemu.New(); err != nil {
			return []Result{outcome("qemu", "", err)}
		}
		return []Result{warning("qemu", emulationWarning)}
	}
	path, version, err := preflight.FirecrackerProgram(s.FirecrackerDir, "firecracker")
	jailer, jailerVersion, jailerErr := preflight.FirecrackerProgram(s.FirecrackerDir, "jailer")
	if err == nil && jailerErr == nil && version != jailerVersion {
		jailerErr = fmt.Errorf("%s is %s, and Firecracker is %s; take both from one release", jailer, jailerVersion, version)
	}
	return []Result{outcome("firecracker", version+" in "+path, err), outcome("jailer", jailerVersion+" in "+jailer, jailerErr)}
}

func checkHost(s *settings.Settings) (results []Result) {
	for _, probe := range []struct {
		name string
		run  func() (string, error)
	}{
		{"guest files", func() (string, error) { return preflight.GuestFiles(s) }},
		{"cgroups", func() (string, error) { return preflight.Cgroups("/sys/fs/cgroup") }},
		{"tun", preflight.Tun},
		{"nftables", preflight.Nftables},
		{"mke2fs", preflight.Formatter},
	} {
		found, err := probe.run()
		results = append(results, outcome(probe.name, found, err))
	}
	return results
}

// bootGuest runs a command in a freshly booted VM. Nothing less tells whether
// KVM works: some hosts have one that makes VMs, and cannot run a stock kernel.
func bootGuest(ctx context.Context, self string, options container.Options, s *settings.Settings) (string, error) {
	// The boot has its own deadline. This one is for a guest that hangs later.
	deadline := time.Duration(s.BootTimeout) + 5*time.Minute
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	id := "check-" + strings.ToLower(rand.Text()[:10])
	global := []string{
		"--root", cmp.Or(options.Root, container.DefaultRoot), "--config", options.ConfigFile, "--vmm", string(s.VMM),
		fmt.Sprintf("--debug=%t", options.Debug), "--log", os.DevNull, "--warm-start=false",
	}
	var stderr bytes.Buffer
	run := exec.CommandContext(ctx, self, slices.Concat(global, []string{"do", "--name", id, "--", "uname", "-r"})...)
	run.Stderr, run.WaitDelay = &stderr, time.Second
	started := time.Now()
	release, err := run.Output()
	elapsed := time.Since(started).Round(10 * time.Millisecond)
	cleanUpErr := errors.Join(exec.Command(self, slices.Concat(global, []string{"delete", "--force", id})...).Run(), report.Discard(s.ReportDir(), id))
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return "", fmt.Errorf("the guest did not finish a command within %v; run check with --debug, and read its console in %s", deadline, s.ConsoleDir())
	case err != nil:
		lines := strings.Split(strings.TrimSpace(stderr.String()), "\n")
		return "", errors.New(cmp.Or(strings.TrimPrefix(lines[len(lines)-1], "csbx-runtime: "), err.Error()))
	}
	return fmt.Sprintf("booted Linux %s and ran a command in %v", bytes.TrimSpace(release), elapsed), cleanUpErr
}

func checkEngines(host engine.Host) (results []Result) {
	engines := host.Find()
	if len(engines) == 0 {
		return []Result{{Name: "engines", Status: Skipped, Detail: "there is no dockerd, containerd or podman"}}
	}
	for _, e := range engines {
		plan, err := e.Register()
		result := outcome(e.Name(), strings.Join(append([]string{plan.Summary}, plan.Notes...), "; "), err)
		if err == nil && len(plan.Changes) > 0 {
			result = warning(e.Name(), plan.Changes[0].Path+" lacks csbx's runtime names, or has them for another installation; run `csbx-runtime install`")
		}
		results = append(results, result)
		if docker, ok := e.(*engine.Docker); ok {
			build := outcome("docker build", "BuildKit runs its steps through csbx", nil)
			if remedy := docker.BuildRemedy(); remedy != "" {
				build = warning(build.Name, "its steps run on the host's kernel; "+remedy)
			}
			results = append(results, build)
		}
	}
	return results
}
