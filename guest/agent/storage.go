package main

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
	scratchDevice   = "/dev/vda"
	scratchDir      = "/run/scratch"
	sharedMemoryDir = "/run/shm"
)

// storage makes the file systems that the host never sees. Those that
// containers share are mounted on first use.
type storage struct {
	mu      sync.Mutex
	mounted map[string]bool
	// users counts the mounts of each shared memory.
	users map[string]int
	// overlays counts those that have been made. The first is number 1.
	overlays atomic.Int64
}

func (s *storage) mountOnce(source, target, fstype string, flags uintptr, data string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mounted[target] {
		return nil
	}
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, fstype, flags, data); err != nil {
		return fmt.Errorf("mount %s in the guest: %w", source, err)
	}
	if s.mounted == nil {
		s.mounted = map[string]bool{}
	}
	s.mounted[target] = true
	return nil
}

func (s *storage) sharedMemory(memory protocol.SharedMemory) (string, error) {
	dir := filepath.Join(sharedMemoryDir, memory.Key)
	s.mu.Lock()
	if s.users == nil {
		s.users = map[string]int{}
	}
	s.users[dir]++
	s.mu.Unlock()
	return dir, s.mountOnce("shm", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, fmt.Sprintf("mode=1777,size=%d", memory.Size))
}

// releaseSharedMemory takes the sources of an ended container's mounts, and frees
// the shared memory among them that no other container has.
func (s *storage) releaseSharedMemory(sources []string) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, dir := range sources {
		if s.users[dir] > 1 {
			s.users[dir]--
		} else if s.users[dir] == 1 {
			delete(s.users, dir)
			delete(s.mounted, dir)
			err = errors.Join(err, unix.Unmount(dir, unix.MNT_DETACH), os.Remove(dir))
		}
	}
	return err
}

// overlay is a container's folder on the scratch disk.
type overlay string

func overlayAt(number int64) overlay { return overlay(filepath.Join(scratchDir, fmt.Sprint(number))) }

func (o overlay) upper() string  { return filepath.Join(string(o), "upper") }
func (o overlay) work() string   { return filepath.Join(string(o), "work") }
func (o overlay) merged() string { return filepath.Join(string(o), "merged") }

// prepare makes the overlay's folders, unless that has been done ahead.
func (s *storage) prepare(o overlay) error {
	// The disk is thrown away, so nothing on it needs to be durable, or ready for later.
	if err := s.mountOnce(scratchDevice, scratchDir, "ext4", unix.MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps,nobarrier"); err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(o.upper(), 0o755), os.MkdirAll(o.work(), 0o755), os.MkdirAll(o.merged(), 0o755))
}

// mountOverlay puts a writable layer on the scratch disk over lower.
func (s *storage) mountOverlay(lower string) (overlay, error) {
	o := overlayAt(s.overlays.Add(1))
	upper := o.upper()
	var root unix.Stat_t
	err := errors.Join(s.prepare(o), unix.Stat(lower, &root))
	if err == nil {
		// The overlay's root has the owner, mode and ACLs of the upper folder.
		err = errors.Join(
			unix.Chown(upper, int(root.Uid), int(root.Gid)), unix.Chmod(upper, root.Mode&0o7777),
			copyAttribute(lower, upper, "system.posix_acl_access"), copyAttribute(lower, upper, "system.posix_acl_default"),
		)
	}
	if err == nil {
		options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,volatile,redirect_dir=on", lower, upper, o.work())
		err = unix.Mount("overlay", o.merged(), "overlay", 0, options)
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

func (o overlay) remove() error {
	if err := unix.Unmount(o.merged(), unix.MNT_DETACH); err != nil {
		return err
	}
	return os.RemoveAll(string(o))
}

// limitDiskRates makes the container's io.max hold the profile's rates. The
// bundle's own block limits name host devices, and stay on the host.
func limitDiskRates(spec *specs.Spec, confinement *protocol.Confinement) error {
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
