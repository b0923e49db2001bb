package plan

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/runc/libcontainer/configs"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/vmm"
)

// Host is all that planning asks of the host.
type Host struct {
	bundle.Host
	// Memory and CPUs are the most that one VM can have.
	Memory int64
	CPUs   int
	// CPU is [checkpoint.LocalCPU].
	CPU func() (checkpoint.CPU, error)
	// SelectProfile is [profile.Select], which may read the operator's file.
	SelectProfile func(pinned, annotation string) (*profile.Profile, error)
	// RealPath is [filepath.EvalSymlinks], and Glob is [filepath.Glob].
	RealPath func(path string) (string, error)
	Glob     func(pattern string) ([]string, error)
}

// LocalHost describes the host that this process runs on.
func LocalHost() (Host, error) {
	// runtime.NumCPU would count only those that the caller is pinned to.
	online, err := os.ReadFile("/sys/devices/system/cpu/online")
	var cpus *unix.CPUSet
	if err == nil {
		cpus, err = configs.ToCPUSet(string(online))
	}
	if err != nil {
		return Host{}, fmt.Errorf("count the host's CPUs: %w", err)
	}
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // It fails only on a bad pointer.
	return Host{
		Host: bundle.LocalHost(), CPU: checkpoint.LocalCPU, SelectProfile: profile.Select, RealPath: filepath.EvalSymlinks, Glob: filepath.Glob,
		Memory: int64(info.Totalram) * int64(info.Unit), CPUs: min(cpus.Count(), vmm.MaxCPUs),
	}, nil
}
