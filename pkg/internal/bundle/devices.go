package bundle

import (
	"fmt"
	"os"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

type deviceNumber struct {
	block        bool
	major, minor int64
}

// guestDevices stand for no hardware, so the guest's are as good as the host's.
var guestDevices = map[deviceNumber]string{
	{false, 1, 3}: "/dev/null", {false, 1, 5}: "/dev/zero", {false, 1, 7}: "/dev/full",
	{false, 1, 8}: "/dev/random", {false, 1, 9}: "/dev/urandom",
	{false, 5, 0}: "/dev/tty", {false, 5, 2}: "/dev/ptmx",
	{false, 10, 200}: "/dev/net/tun", {false, 10, 229}: "/dev/fuse",
}

// ownDevice returns the guest's node that stands for a bound device of the host's.
func (p *splitter) ownDevice(number deviceNumber) (path string, ok bool) {
	if number == (deviceNumber{false, 1, 11}) && p.isPrivileged() {
		return "/dev/kmsg", true // A kubelet in a container wants it.
	}
	path, ok = guestDevices[number]
	return path, ok
}

func refuseDevice(path string) error {
	return refuse("the host device "+path, "remove it, or "+useRunc)
}

func (p *splitter) splitDevices() error {
	linux := p.Guest.Linux
	privileged := p.isPrivileged()
	var kept []specs.LinuxDevice
	for _, device := range linux.Devices {
		number := deviceNumber{device.Type == "b", device.Major, device.Minor}
		_, inGuest := guestDevices[number]
		switch {
		case device.Type == "p":
			// The numbers mean nothing here, and libcontainer fails on any but zero.
			device.Major, device.Minor = 0, 0
			kept = append(kept, device)
		case inGuest:
			kept = append(kept, device)
		case privileged:
		case p.host.HasDevice(number.block, number.major, number.minor):
			return refuseDevice(device.Path)
		default:
			// A node that leads nowhere on the host is only a name.
			kept = append(kept, device)
		}
	}
	if left := len(linux.Devices) - len(kept); left > 0 {
		p.Notes = append(p.Notes, fmt.Sprintf("the container is privileged in its guest only; %d host devices are left out", left))
	}
	if linux.Devices = kept; privileged {
		for _, own := range privilegedDevices() {
			if !slices.ContainsFunc(kept, func(device specs.LinuxDevice) bool { return device.Path == own.Path }) {
				linux.Devices = append(linux.Devices, own)
			}
		}
	}
	return nil
}

// privilegedDevices are the guest's, whatever the host has. Opening one loads its driver.
func privilegedDevices() []specs.LinuxDevice {
	node := func(name, kind string, major, minor int64, mode os.FileMode) specs.LinuxDevice {
		return specs.LinuxDevice{Path: "/dev/" + name, Type: kind, Major: major, Minor: minor, FileMode: &mode}
	}
	devices := []specs.LinuxDevice{
		node("kmsg", "c", 1, 11, 0o644), node("fuse", "c", 10, 229, 0o666), node("net/tun", "c", 10, 200, 0o666),
		node("loop-control", "c", 10, 237, 0o660), node("mapper/control", "c", 10, 236, 0o600),
		node("btrfs-control", "c", 10, 234, 0o660), node("autofs", "c", 10, 235, 0o644), node("cuse", "c", 10, 203, 0o600),
	}
	// A container's /dev does not get the nodes that the kernel makes later.
	const loopDevices = 32
	for n := range int64(loopDevices) {
		devices = append(devices, node(fmt.Sprint("loop", n), "b", 7, n, 0o660))
	}
	return devices
}

// isPrivileged recognises the device rule that engines add for --privileged.
func (p *Split) isPrivileged() bool {
	rules := p.Guest.Linux.Resources.Devices
	wildcard := func(number *int64) bool { return number == nil || *number == -1 }
	for _, rule := range slices.Backward(rules) {
		if (rule.Type == "" || rule.Type == "a") && wildcard(rule.Major) && wildcard(rule.Minor) {
			return rule.Allow
		}
	}
	return false
}
