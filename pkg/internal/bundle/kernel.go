package bundle

import (
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

// A job that binds parts of the host's kernel wants those of the kernel that
// it runs on, which here is the guest's.

const cgroupMount = "/sys/fs/cgroup"

// UseOwnCgroups replaces each bind of the host's cgroups with a mount of the
// container's own. It comes before a profile, which makes those read-only.
func UseOwnCgroups(spec *specs.Spec, host Host) {
	for i, mount := range spec.Mounts {
		if !isBind(&mount) || !isCgroupTree(mount, host) {
			continue
		}
		access := "rw"
		if isReadOnly(mount.Options) {
			access = "ro"
		}
		spec.Mounts[i] = specs.Mount{
			Destination: mount.Destination, Type: "cgroup", Source: "cgroup", Options: []string{"nosuid", "noexec", "nodev", access},
		}
	}
}

// isCgroupTree goes by name too, since with cgroup v1 the top is a tmpfs.
func isCgroupTree(bind specs.Mount, host Host) bool {
	if filepath.Clean(bind.Source) == cgroupMount {
		return true
	}
	if filepath.Clean(bind.Destination) != cgroupMount || !filepath.IsAbs(bind.Source) {
		return false
	}
	source, err := host.Inspect(bind.Source)
	return err == nil && (source.FileSystem == unix.CGROUP_SUPER_MAGIC || source.FileSystem == unix.CGROUP2_SUPER_MAGIC)
}

// may tells whether the container has a capability, or all that its engine could give.
func (p *Split) may(capability string) bool {
	caps := p.Guest.Process.Capabilities
	return p.isPrivileged() || caps != nil && slices.Contains(caps.Bounding, capability)
}

// splitOwnKernel takes the host's devices and modules back out of the shares,
// for a container that could use the guest's.
func (p *splitter) splitOwnKernel() error {
	for i := range p.Guest.Mounts {
		mount := &p.Guest.Mounts[i]
		switch source := filepath.Clean(p.Shares[i].Source); {
		case (source == "/lib/modules" || source == "/usr/lib/modules") && p.may("CAP_SYS_MODULE"):
			delete(p.Shares, i)
			mount.Source = guestboot.ModulesDir
		case source == "/dev" && p.isPrivileged() && !p.Shares[i].ReadOnly:
			delete(p.Shares, i)
			*mount = specs.Mount{Destination: mount.Destination, Type: "devtmpfs", Source: "devtmpfs", Options: []string{"nosuid"}}
			p.furnishDevices(mount.Destination, p.Guest.Mounts[i+1:])
		}
	}
	return nil
}

// furnishDevices adds the mounts that would have come with the host's /dev.
func (p *splitter) furnishDevices(dir string, later []specs.Mount) {
	for _, below := range []specs.Mount{
		{Destination: "pts", Type: "devpts", Source: "devpts", Options: []string{"nosuid", "noexec", "ptmxmode=0666", "mode=0620", "gid=5"}},
		{Destination: "shm", Type: "tmpfs", Source: "shm", Options: []string{"nosuid", "nodev", "mode=1777"}},
	} {
		below.Destination = filepath.Join(dir, below.Destination)
		if !slices.ContainsFunc(later, func(m specs.Mount) bool { return filepath.Clean(m.Destination) == below.Destination }) {
			p.Guest.Mounts = append(p.Guest.Mounts, below)
		}
	}
}

// DiskMounts returns the shares that are to hold a file system of the guest's:
// the writable ones at these paths, in a container that can mount overlays.
func (p *Split) DiskMounts(paths []string) (indexes []int) {
	if !p.MayMount() {
		return nil
	}
	for i, mount := range p.Guest.Mounts {
		isHere := func(path string) bool { return filepath.Clean(path) == filepath.Join("/", mount.Destination) }
		if share, ok := p.Shares[i]; ok && !share.ReadOnly && slices.ContainsFunc(paths, isHere) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// MayMount tells whether the container can change its own mounts.
func (p *Split) MayMount() bool { return p.may("CAP_SYS_ADMIN") }
