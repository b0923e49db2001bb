// Package overlay keeps the throw-away layers that a profile puts over a container's
// files, on the scratch disk, and tells what has changed in them.
package overlay

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	scratchDevice = "/dev/vda"
	// ScratchDir is where the scratch disk is mounted.
	ScratchDir = "/run/scratch"
)

var mountScratch = sync.OnceValue(func() error {
	// The disk is thrown away, so nothing on it needs to be durable, or ready for later.
	const options = "noinit_itable,no_prefetch_block_bitmaps,nobarrier"
	if err := errors.Join(os.MkdirAll(ScratchDir, 0o755), unix.Mount(scratchDevice, ScratchDir, "ext4", unix.MS_NOATIME, options)); err != nil {
		return fmt.Errorf("mount %s in the guest: %w", scratchDevice, err)
	}
	return nil
})

// made counts the overlays. The first is number 1.
var made atomic.Int64

// Overlay is a container's directory on the scratch disk.
type Overlay string

func overlayAt(number int64) Overlay { return Overlay(filepath.Join(ScratchDir, fmt.Sprint(number))) }

func (o Overlay) upper() string { return filepath.Join(string(o), "upper") }
func (o Overlay) work() string  { return filepath.Join(string(o), "work") }

// Merged is where the overlay is mounted.
func (o Overlay) Merged() string { return filepath.Join(string(o), "merged") }

// Prepare does ahead of time what the first overlay needs of the disk.
func Prepare() error { return overlayAt(1).prepare() }

func (o Overlay) prepare() error {
	if err := mountScratch(); err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(o.upper(), 0o755), os.MkdirAll(o.work(), 0o755), os.MkdirAll(o.Merged(), 0o755))
}

// Mount puts a writable layer on the scratch disk over lower.
func Mount(lower string) (Overlay, error) {
	o := overlayAt(made.Add(1))
	upper := o.upper()
	var root unix.Stat_t
	err := errors.Join(o.prepare(), unix.Stat(lower, &root))
	if err == nil {
		// The overlay's root has the owner, mode and ACLs of the upper folder.
		err = errors.Join(
			unix.Chown(upper, int(root.Uid), int(root.Gid)), unix.Chmod(upper, root.Mode&0o7777),
			copyAttribute(lower, upper, "system.posix_acl_access"), copyAttribute(lower, upper, "system.posix_acl_default"),
		)
	}
	if err == nil {
		options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,volatile,redirect_dir=on", lower, upper, o.work())
		err = unix.Mount("overlay", o.Merged(), "overlay", 0, options)
	}
	if err != nil {
		return "", fmt.Errorf("mount the overlay: %w", errors.Join(err, os.RemoveAll(string(o))))
	}
	return o, nil
}

func copyAttribute(from, to, name string) error {
	value := make([]byte, 4096) // as much as the scratch disk can store
	size, err := unix.Getxattr(from, name, value)
	if err == unix.ENODATA {
		return nil
	}
	if err != nil {
		return err
	}
	return unix.Setxattr(to, name, value[:size], 0)
}

// Remove unmounts the overlay, and frees its room.
func (o Overlay) Remove() error {
	if err := unix.Unmount(o.Merged(), unix.MNT_DETACH); err != nil {
		return err
	}
	return os.RemoveAll(string(o))
}

// LimitRates makes the container's io.max hold the profile's rates. The
// bundle's own block limits name host devices, and stay on the host.
func LimitRates(spec *specs.Spec, confinement *protocol.Confinement) error {
	var disk unix.Stat_t
	if err := unix.Stat(scratchDevice, &disk); err != nil {
		return fmt.Errorf("find the scratch disk: %w", err)
	}
	limit := func(rate int64) []specs.LinuxThrottleDevice {
		if rate <= 0 {
			return nil
		}
		device := specs.LinuxBlockIODevice{Major: int64(unix.Major(disk.Rdev)), Minor: int64(unix.Minor(disk.Rdev))}
		return []specs.LinuxThrottleDevice{{LinuxBlockIODevice: device, Rate: uint64(rate)}}
	}
	bytes, operations := limit(confinement.DiskBytesPerSecond), limit(confinement.DiskIOPS)
	spec.Linux.Resources.BlockIO = &specs.LinuxBlockIO{
		ThrottleReadBpsDevice: bytes, ThrottleWriteBpsDevice: bytes,
		ThrottleReadIOPSDevice: operations, ThrottleWriteIOPSDevice: operations,
	}
	return nil
}
