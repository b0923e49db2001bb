package setup

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/internal/disk"
	"github.com/csbx/csbx/pkg/internal/engine"
	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/internal/preflight"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
)

var errEmulation = failure.WithRemedy(errors.New("emulation is slow, and is not a security boundary"), "use Firecracker for code that you do not trust")

// Status is the outcome of one check.
type Status string

// The outcomes. Failed means that containers cannot start, or that work which the
// operator has given to csbx would run on the host's kernel.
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

func outcome(name, found string, err error) Result {
	if err == nil {
		return Result{Name: name, Status: Passed, Detail: found}
	}
	fault, remedy := failure.Split(err)
	return Result{
		Name: name, Status: Failed, Detail: strings.ReplaceAll(fault, "\n", "; "),
		Remedy: cmp.Or(remedy, "correct that, and run check again"),
	}
}

// advice is the outcome of a check whose fault stops no plain container.
func advice(name, found string, err error) Result {
	result := outcome(name, found, err)
	if err != nil {
		result.Status = Warning
	}
	return result
}

// GuestRelease returns the version of the kernel that guests boot.
func GuestRelease(options container.Options) (string, error) {
	s, err := options.Settings()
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
		s, err := options.Settings()
		if err == nil {
			err = errors.Join(selfErr, preflight.Policy(s))
		}
		if err != nil {
			yield(outcome("configuration", "", err))
			return
		}
		ready := true
		report := func(results ...Result) bool {
			return !slices.ContainsFunc(results, func(r Result) bool {
				ready = ready && r.Status != Failed
				return !yield(r)
			})
		}
		t := trial{runtime: self, options: options, settings: s}
		_ = report(outcome("configuration", "the VMM is "+string(s.VMM), nil)) &&
			report(checkVMM(s)...) && report(checkHost(s)...) &&
			report(checkBoot(ctx, t, ready)) && report(checkWarmStart(ctx, t, ready)) &&
			!isNodeBuild(self) && // The installer asks the running containerd instead.
			report(checkEngines(engine.LocalHost(filepath.Dir(self)))...)
	}
}

func checkVMM(s *settings.Settings) (results []Result) {
	if driver := drivers.For(s.VMM, s.FirecrackerDir); driver.Traits().Emulated {
		if _, err := driver.Program(); err != nil {
			return []Result{outcome("qemu", "", err)}
		}
		return []Result{advice("qemu", "", errEmulation)}
	}
	vmm, jailer := findPrograms(s.FirecrackerDir)
	for _, p := range []program{vmm, jailer} {
		results = append(results, outcome(p.name, p.version+" in "+p.path, p.fault))
	}
	return results
}

func checkHost(s *settings.Settings) (results []Result) {
	host := preflight.Host{Root: "/"}
	for _, probe := range []struct {
		name  string
		judge func(name, found string, err error) Result
		run   func() (string, error)
	}{
		{"guest files", outcome, func() (string, error) { return preflight.GuestFiles(s) }},
		{"modules", advice, func() (string, error) { return preflight.Modules(s) }},
		{"cgroups", outcome, func() (string, error) { return preflight.Cgroups("/sys/fs/cgroup") }},
		{"tun", outcome, preflight.Tun},
		{"nftables", outcome, func() (string, error) { return preflight.Nftables(false) }},
		{"pods", advice, func() (string, error) { return preflight.Nftables(true) }},
		{"mke2fs", outcome, disk.Formatter},
		{"inotify", advice, host.Inotify},
		{"swap", advice, host.Swap},
		{"ksm", advice, host.KSM},
		{"smt", advice, host.SMT},
		{"cgroup speed", advice, host.CgroupSpeed},
		{"kvm-pit", advice, host.Timer},
	} {
		found, err := probe.run()
		results = append(results, probe.judge(probe.name, found, err))
	}
	return results
}

const notTried = "it is not tried until the failures above are fixed"

func checkBoot(ctx context.Context, t trial, ready bool) Result {
	name := "boot"
	if !drivers.For(t.settings.VMM, "").Traits().Emulated {
		name = "kvm"
		kvm, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
		if err != nil {
			return outcome(name, "", failure.WithRemedy(err, "run as root, turn on virtualization (nested, in a VM), and load kvm_intel or kvm_amd"))
		}
		kvm.Close()
	}
	if !ready {
		return Result{Name: name, Status: Skipped, Detail: notTried}
	}
	return t.boot(ctx, name)
}

func checkWarmStart(ctx context.Context, t trial, ready bool) Result {
	const name = "warm start"
	switch {
	case !t.settings.WarmStart:
		return Result{Name: name, Status: Skipped, Detail: "warm_start is off"}
	case !ready:
		return Result{Name: name, Status: Skipped, Detail: notTried}
	}
	return t.warmStart(ctx, name)
}

func checkEngines(host engine.Host) (results []Result) {
	engines := host.Find()
	if len(engines) == 0 {
		return []Result{{Name: "engines", Status: Skipped, Detail: "there is no dockerd, containerd or podman"}}
	}
	for _, e := range engines {
		plan, err := e.Register(false)
		result := outcome(e.Name(), strings.Join(append([]string{plan.Summary}, plan.Notes...), "; "), err)
		if err == nil && len(plan.Changes) > 0 {
			result = Result{Name: e.Name(), Status: Warning, Remedy: "run `csbx-runtime install`",
				Detail: plan.Changes[0].Path + " lacks csbx's settings, or has them for another installation"}
		}
		results = append(results, result)
		if docker, ok := e.(*engine.Docker); ok {
			judge := advice
			expected, err := docker.CheckBuilds()
			if expected {
				judge = outcome
			}
			build := judge("docker build", "BuildKit runs its steps through csbx", err)
			results = append(results, build)
		}
	}
	return results
}
