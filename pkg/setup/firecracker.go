package setup

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"

	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/internal/preflight"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker/release"
)

// program is firecracker or jailer, as a sandbox would find it. Path and version
// are set as far as they are known, also beside a fault.
type program struct {
	name, path, version string
	fault               error
}

func findPrograms(dir string) (vmm, jailer program) {
	find := func(name string) program {
		path, version, err := preflight.FirecrackerProgram(dir, name)
		return program{name, path, version, err}
	}
	vmm, jailer = find("firecracker"), find("jailer")
	if vmm.fault == nil && jailer.fault == nil && vmm.version != jailer.version {
		jailer.fault = failure.WithRemedy(fmt.Errorf("%s is %s, and Firecracker is %s", jailer.path, jailer.version, vmm.version), "take both from one release")
	}
	return vmm, jailer
}

// provideVMM never puts emulation in the place of a missing Firecracker, nor an
// older Firecracker in the place of a newer one.
func (i *installer) provideVMM(ctx context.Context, s *settings.Settings) error {
	if drivers.For(s.VMM, "").Traits().Emulated {
		i.say("qemu", "%v", errEmulation)
		return nil
	}
	vmm, jailer := findPrograms(s.FirecrackerDir)
	fault := cmp.Or(vmm.fault, jailer.fault)
	if fault == nil && (i.FirecrackerVersion == "" || vmm.version == i.release.Tag) {
		i.say("firecracker", "found %s, which is %s", vmm.path, vmm.version)
		return nil
	}
	switch {
	case vmm.path == "" || jailer.path == "":
		i.say("firecracker", "it is missing, or its jailer is")
	case fault != nil:
		i.say("firecracker", "%v", fault)
	}
	dir := cmp.Or(s.FirecrackerDir, filepath.Join(i.host.Root, firecracker.InstallDir))
	// What is in dir may be hidden by another that comes earlier in the PATH.
	oldVMM, oldJailer := findPrograms(dir)
	for _, p := range []program{vmm, jailer, oldVMM, oldJailer} {
		if p.version != "" && firecracker.CompareVersions(p.version, i.release.Tag) > 0 {
			return fmt.Errorf("%s is %s, and is not replaced with the older %s; name a release with --firecracker-version and --firecracker-sha256, or remove it",
				p.path, p.version, i.release.Tag)
		}
	}
	return i.offerDownload(ctx, dir, s)
}

func (i *installer) offerDownload(ctx context.Context, dir string, s *settings.Settings) error {
	offer := fmt.Sprintf("download %s into %s", i.release.URL, dir)
	switch {
	case i.DryRun:
		i.say("firecracker", "would offer to %s", offer)
	case i.Confirm == nil || !i.Confirm("May csbx "+offer+"?"):
		i.say("firecracker", "nothing was downloaded; to fetch %s, repeat this as `csbx-runtime install --download`", i.release.Tag)
	default:
		if err := i.release.Install(ctx, dir, i.progress()); err != nil {
			return err
		}
		i.say("firecracker", "installed %s in %s; its SHA-256 is the expected one", i.release.Tag, dir)
		for _, name := range release.Programs {
			if path, err := firecracker.Find(s.FirecrackerDir, name); err == nil && filepath.Dir(path) != filepath.Clean(dir) {
				i.say("firecracker", "remove %s, or set firecracker_dir to %q, so that the new one is found", path, dir)
			}
		}
	}
	return nil
}

// progress prints a line for each step, which reads well in a log too.
func (i *installer) progress() release.Progress {
	const mebibyte = 1 << 20
	next := int64(1)
	return func(done, total int64) {
		switch {
		case done < next:
		case total > 0:
			i.say("firecracker", "%3d%% of %.1f MiB", 100*done/total, float64(total)/mebibyte)
			next = max(min(done+total/5, total), done+1)
		default:
			i.say("firecracker", "%.1f MiB", float64(done)/mebibyte)
			next = done + mebibyte
		}
	}
}
