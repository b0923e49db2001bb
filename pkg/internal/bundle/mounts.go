package bundle

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/kernelfs"
	"github.com/csbx/csbx/pkg/protocol"
)

// MaxMounts bounds the mounts of a container.
const MaxMounts = 512

// PublicOption makes a bind read-only, and leaves of it what any user of the host may read.
const PublicOption = "x-csbx.public"

// guestFileSystems need nothing of the host.
var guestFileSystems = []string{"proc", "sysfs", "tmpfs", "ramfs", "devpts", "mqueue", "cgroup", "cgroup2", "hugetlbfs", "bpf"}

func (p *splitter) absolute(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(p.dir, path)
}

func (p *splitter) inspect(role, path string) (string, Source, error) {
	path = p.absolute(path)
	source, err := p.host.Inspect(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", source, fmt.Errorf("%s %s is missing; create it, or correct %s", role, path, ConfigName)
	}
	if err != nil {
		return "", source, fmt.Errorf("%s %s: %w", role, path, err)
	}
	if name, ok := kernelfs.Name(source.FileSystem); ok {
		return "", source, refuse(fmt.Sprintf("the host's %s (%s %s)", name, role, path), "mount the guest's own, or "+useRunc)
	}
	return path, source, nil
}

func (p *splitter) splitRoot() error {
	path, source, err := p.inspect("the root directory", p.Guest.Root.Path)
	if err != nil {
		return err
	}
	if source.Type != unix.S_IFDIR {
		return fmt.Errorf("the root %s must be a directory; unpack the image, and name that directory", path)
	}
	p.Root, p.RootFlags, p.Guest.Root.Path = path, rootFlags(source), ""
	return nil
}

func (p *splitter) splitMounts() error {
	if count := len(p.Guest.Mounts); count > MaxMounts {
		return fmt.Errorf("%d mounts are over the limit of %d; mount a directory that holds several of them", count, MaxMounts)
	}
	for i := range p.Guest.Mounts {
		mount := &p.Guest.Mounts[i]
		// libcontainer lets a destination begin with the root's path on the host.
		if inside, ok := p.inRoot(mount.Destination); ok {
			mount.Destination = inside
		}
		var err error
		switch {
		case len(mount.UIDMappings)+len(mount.GIDMappings) > 0 || hasOption(mount, "idmap", "ridmap"):
			err = refuse("the id-mapped mount on "+mount.Destination, "change the files' owners instead")
		case isBind(mount):
			err = p.splitBind(i, mount)
		case !slices.Contains(guestFileSystems, mount.Type):
			err = refuse(fmt.Sprintf("the %q mount on %s", mount.Type, mount.Destination), "mount it on the host, and bind that directory")
		}
		if err != nil {
			return err
		}
		// The guest has no SELinux to give these a meaning.
		mount.Options = slices.DeleteFunc(mount.Options, func(option string) bool { return strings.HasPrefix(option, "context=") })
	}
	return nil
}

func (p *splitter) splitBind(index int, mount *specs.Mount) error {
	path, recursive := p.absolute(mount.Source), hasOption(mount, "rbind")
	mount.Type, mount.Source = "bind", ""
	public := hasOption(mount, PublicOption)
	mount.Options = slices.DeleteFunc(mount.Options, func(option string) bool { return option == PublicOption })
	if !hasOption(mount, "bind", "rbind") {
		mount.Options = append(mount.Options, "bind")
	}
	if inside, ok := p.inRoot(path); ok && showsAMount(inside, recursive, p.Guest.Mounts[:index]) {
		p.Rebinds[index] = inside
		return nil
	}
	_, source, err := p.inspect("the mount source", path)
	if err != nil {
		return err
	}
	mount.Options = append(p.inheritedOptions(source, mount), mount.Options...)
	switch {
	case source.Type == unix.S_IFCHR || source.Type == unix.S_IFBLK:
		own, ok := p.ownDevice(deviceNumber{source.Type == unix.S_IFBLK, source.Major, source.Minor})
		if !ok {
			return refuseDevice(path)
		}
		mount.Source = own
		return nil
	case p.sharesIPC && bindsItself(path, mount.Destination, sharedMemoryDir):
		p.SharedMemory[index] = protocol.SharedMemory{Key: source.Identity, Size: max(source.Capacity, leastHostSharedMemory)}
		p.Notes = append(p.Notes, "the host's /dev/shm is not shared with a VM; the container gets one that is private to its sandbox")
		return nil
	case source.Type == unix.S_IFDIR && source.FileSystem == unix.TMPFS_MAGIC && isSharedMemory(mount.Destination, path):
		p.SharedMemory[index] = protocol.SharedMemory{Key: source.Identity, Size: source.Capacity}
		return nil
	case source.Type == unix.S_IFIFO:
		p.Notes = append(p.Notes, fmt.Sprintf("the FIFO %s is mounted on %s, but carries no data across the VM's boundary", path, mount.Destination))
	}
	if hasOption(mount, "shared", "rshared", "slave", "rslave") {
		p.Notes = append(p.Notes, fmt.Sprintf("later mounts below %s do not propagate across the VM's boundary", mount.Destination))
	}
	p.Shares[index] = Share{Source: path, Recursive: recursive, ReadOnly: public || isReadOnly(mount.Options), Public: public}
	return nil
}

// inRoot returns the container's name for a path of the host that lies in its root.
func (p *splitter) inRoot(path string) (string, bool) {
	root := filepath.Clean(p.Root)
	if root == "/" || !isWithin(path, root) {
		return "", false
	}
	return filepath.Join("/", strings.TrimPrefix(filepath.Clean(path), root)), true
}

// showsAMount tells whether a bind of a path in the container would show one of its earlier mounts.
func showsAMount(path string, recursive bool, earlier []specs.Mount) bool {
	return slices.ContainsFunc(earlier, func(mount specs.Mount) bool {
		point := filepath.Join("/", mount.Destination)
		return isWithin(path, point) || recursive && isWithin(point, path)
	})
}

func isWithin(path, folder string) bool {
	rest, err := filepath.Rel(folder, path)
	return err == nil && filepath.IsLocal(rest)
}

// isSharedMemory recognises the tmpfs that Podman and CRI make for /dev/shm.
// A folder that a user mounts there is shared like any other.
func isSharedMemory(destination, source string) bool {
	return filepath.Clean(destination) == sharedMemoryDir && filepath.Base(source) == "shm" && source != sharedMemoryDir
}

// isReadOnly follows mount(8), where the last option wins. The recursive
// option is applied after the others.
func isReadOnly(options []string) bool {
	last := func(yes, no string) (result, found bool) {
		for _, option := range options {
			if option == yes || option == no {
				result, found = option == yes, true
			}
		}
		return result, found
	}
	if result, found := last("rro", "rrw"); found {
		return result
	}
	result, _ := last("ro", "rw")
	return result
}

func isBind(mount *specs.Mount) bool {
	return mount.Type == "bind" || hasOption(mount, "bind", "rbind")
}

func hasOption(mount *specs.Mount, names ...string) bool {
	return slices.ContainsFunc(mount.Options, func(option string) bool { return slices.Contains(names, option) })
}
