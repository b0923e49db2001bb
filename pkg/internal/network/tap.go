package network

import (
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// TapName is the tap that the VM's NIC is attached to.
const TapName = "csbx0"

// attachTap makes the tap if it is not there.
func attachTap(flags uint16) (*os.File, error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		// The usual words for this would read as the user's command being missing.
		return nil, errors.New("/dev/net/tun is missing; load the tun module")
	} else if err != nil {
		return nil, fmt.Errorf("open /dev/net/tun: %w", err)
	}
	request, err := unix.NewIfreq(TapName)
	if err == nil {
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR | flags)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), TapName), nil
}

// makeTap leaves the tap down, so that nothing passes. It is persistent,
// because a tap has one holder at a time and Firecracker opens it by name.
func makeTap(owner int) error {
	tap, err := attachTap(unix.IFF_TUN_EXCL)
	if errors.Is(err, unix.EBUSY) {
		// The caller has the claim, so this is left over from a killed sandbox.
		if err = removeLink(TapName); err == nil {
			tap, err = attachTap(unix.IFF_TUN_EXCL)
		}
	}
	if err != nil {
		return err
	}
	defer tap.Close()
	if err := deafenTap(); err != nil {
		return err
	}
	if err := unix.IoctlSetInt(int(tap.Fd()), unix.TUNSETOWNER, owner); err != nil {
		return err
	}
	return unix.IoctlSetInt(int(tap.Fd()), unix.TUNSETPERSIST, 1)
}

// deafenTap keeps the namespace's own stack from speaking on the tap, and from
// answering or routing what comes from it. The rules see to that too, but a
// killed monitor loses its rules a moment before its VM dies.
func deafenTap() error {
	for _, setting := range []struct{ family, name, value string }{
		// With no address on the tap, no source passes this check.
		{"ipv4", "rp_filter", "1"},
		{"ipv4", "arp_ignore", "8"},
		{"ipv6", "disable_ipv6", "1"},
	} {
		path := "/proc/sys/net/" + setting.family + "/conf/" + TapName + "/" + setting.name
		err := os.WriteFile(path, []byte(setting.value), 0)
		if err != nil && (setting.family != "ipv6" || !errors.Is(err, os.ErrNotExist)) {
			return err
		}
	}
	return nil
}

// OpenTap opens the tap for a VMM that takes a descriptor. Each frame has a
// virtio header. From now on the tap ends with the file's last holder.
func OpenTap() (*os.File, error) {
	tap, err := attachTap(0)
	if err != nil {
		return nil, fmt.Errorf("open tap %s: %w", TapName, err)
	}
	if err := unix.IoctlSetInt(int(tap.Fd()), unix.TUNSETPERSIST, 0); err != nil {
		_ = tap.Close()
		return nil, fmt.Errorf("open tap %s: %w", TapName, err)
	}
	return tap, nil
}

// TryLinks makes each of csbx's devices in the thread's network namespace, which
// must be one that is thrown away.
func TryLinks() error {
	tap, err := OpenTap()
	if err != nil {
		return err
	}
	defer tap.Close()
	_, err = makeChecksumVeth()
	return err
}

// isOwnLink tells csbx's devices from the engine's.
func isOwnLink(name string) bool {
	return name == TapName || name == checksumIn || name == checksumOut || name == toProxyNet
}

func removeOwnLinks() error {
	return errors.Join(removeLink(TapName), removeLink(checksumIn), removeLink(toProxyNet))
}

func removeLink(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil && !errors.As(err, &netlink.LinkNotFoundError{}) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("remove %s: %w", name, err)
	}
	return nil
}
