package plan

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runc/libcontainer/configs"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/profile"
)

// Host is all that planning asks of the host.
type Host struct {
	bundle.Host
	Memory int64
	CPUs   int
	// AddressBits are those of a physical address, or zero if the CPU does not tell.
	AddressBits int
	// LacksHugePages says that the CPU has no pages of 1 GiB, as some virtual ones do not.
	LacksHugePages bool
	// StrictOvercommit says that vm.overcommit_memory is 2.
	StrictOvercommit bool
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
	_ = unix.Sysinfo(&info)                                        // It fails only on a bad pointer.
	overcommit, _ := os.ReadFile("/proc/sys/vm/overcommit_memory") // A host that hides it has the default.
	bits, lacksHugePages := localPaging()
	return Host{
		Host: bundle.LocalHost(), CPU: checkpoint.LocalCPU, SelectProfile: profile.Select, RealPath: filepath.EvalSymlinks, Glob: filepath.Glob,
		Memory: int64(info.Totalram) * int64(info.Unit), CPUs: cpus.Count(),
		AddressBits: bits, LacksHugePages: lacksHugePages, StrictOvercommit: strings.TrimSpace(string(overcommit)) == "2",
	}, nil
}

func localPaging() (addressBits int, lacksHugePages bool) {
	file, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return 0, false
	}
	defer file.Close()
	return paging(file)
}

// paging reads /proc/cpuinfo no further than its first CPU. All of it is slow on a large host.
func paging(cpuinfo io.Reader) (addressBits int, lacksHugePages bool) {
	for lines := bufio.NewScanner(cpuinfo); lines.Scan() && lines.Text() != ""; {
		switch name, value, _ := strings.Cut(lines.Text(), ":"); strings.TrimSpace(name) {
		case "flags":
			lacksHugePages = !slices.Contains(strings.Fields(value), "pdpe1gb")
		case "address sizes":
			_, _ = fmt.Sscanf(value, "%d bits physical", &addressBits) // Otherwise the CPU does not tell.
		}
	}
	return addressBits, lacksHugePages
}
