// Package balloon decides when the guest begins to hand free memory back to the host.
//
// Once its driver has the device, the kernel reports all that is free, for half
// a minute. That reads the whole map of the memory, which a clone has to fetch
// from its template page by page, and competes with the container's creation.
// A guest that has just started has nothing to give back, so the driver waits.
package balloon

import (
	"errors"
	"os"
	"path/filepath"
)

const (
	// Module is the name of the driver.
	Module = "virtio_balloon"

	bus      = "/sys/bus/virtio"
	deviceID = "0x0005\n"
)

// LoadDetached runs load, and keeps the driver that it loads from its device.
// Loading cannot wait as well, since a profile closes the kernel to modules.
func LoadDetached(load func() error) error {
	const autoprobe = bus + "/drivers_autoprobe"
	holdErr := os.WriteFile(autoprobe, []byte("0"), 0)
	return errors.Join(holdErr, load(), os.WriteFile(autoprobe, []byte("1"), 0))
}

// Attach gives the driver its device, unless it has it.
func Attach() error {
	devices, err := os.ReadDir(bus + "/devices")
	if err != nil {
		return err
	}
	for _, device := range devices {
		id, err := os.ReadFile(filepath.Join(bus, "devices", device.Name(), "device"))
		if err != nil {
			return err
		}
		if string(id) == deviceID {
			return os.WriteFile(bus+"/drivers_probe", []byte(device.Name()), 0)
		}
	}
	return errors.New("the VM has no balloon")
}
