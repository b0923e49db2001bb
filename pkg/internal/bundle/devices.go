package bundle

import (
	"fmt"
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

func refuseDevice(path string) error {
	return refuse("the host device "+path, "remove it, or "+useRunc)
}

func (p *planner) planDevices() error {
	linux := p.Guest.Linux
	privileged := allowsAllDevices(linux.Resources.Devices)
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
	linux.Devices = kept
	return nil
}

// allowsAllDevices recognises the rule that engines add for --privileged.
func allowsAllDevices(rules []specs.LinuxDeviceCgroup) bool {
	wildcard := func(number *int64) bool { return number == nil || *number == -1 }
	for _, rule := range slices.Backward(rules) {
		if (rule.Type == "" || rule.Type == "a") && wildcard(rule.Major) && wildcard(rule.Minor) {
			return rule.Allow
		}
	}
	return false
}
