package network

import (
	"fmt"
	"math"
	"os"
	"unsafe"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A guest can hand over a frame whose checksum is still to be made, and name
// any two bytes as its place. A NIC would then overwrite the port that the rules
// had allowed, and no rule can see such a request. So under a policy, frames
// first cross a veth pair that offloads nothing, which makes the kernel complete
// their checksums.
const checksumIn, checksumOut = "csbx1", "csbx2"

// makeChecksumVeth returns the index of the device that takes the frames.
func makeChecksumVeth() (int, error) {
	// A killed sandbox may have left one.
	if err := removeLink(checksumIn); err != nil {
		return 0, err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = checksumIn, math.MaxUint16
	pair := netlink.NewVeth(attrs)
	pair.PeerName = checksumOut
	if err := netlink.LinkAdd(pair); err != nil {
		return 0, fmt.Errorf("make a veth pair, which needs the veth module: %w", err)
	}
	if err := stopChecksumOffload(checksumIn); err != nil {
		return 0, err
	}
	if _, err := raise(checksumOut); err != nil {
		return 0, err
	}
	return raise(checksumIn)
}

// raise brings up a device of csbx's own, and returns its index.
func raise(name string) (int, error) {
	device, err := netlink.LinkByName(name)
	if err == nil {
		// This only spares it an address, and fails where there is no IPv6.
		_ = netlink.LinkSetIP6AddrGenMode(device, nl.IN6_ADDR_GEN_MODE_NONE)
		err = netlink.LinkSetUp(device)
	}
	if err != nil {
		return 0, fmt.Errorf("bring up %s: %w", name, err)
	}
	return device.Attrs().Index, nil
}

// stopChecksumOffload turns off segmentation too, which depends on it.
func stopChecksumOffload(device string) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(socket)
	// This is the kernel's struct ifreq, pointing at a struct ethtool_value.
	request := struct {
		name  [unix.IFNAMSIZ]byte
		value *[2]uint32
		_     [16]byte
	}{value: &[2]uint32{unix.ETHTOOL_STXCSUM, 0}}
	copy(request.name[:], device)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return fmt.Errorf("turn off checksum offload on %s: %w", device, errno)
	}
	return nil
}
