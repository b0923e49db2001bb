package loopdisk

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/modules"
)

// firstLoop lies beyond the devices that containers have nodes for.
const firstLoop = 128

// attach returns a new loop device on the image, which lets go of it when
// nothing has the device open or mounted.
func attach(image *os.File) (*os.File, error) {
	const controlPath = "/dev/loop-control"
	if _, err := os.Stat(controlPath); err != nil {
		if err := modules.Load("loop"); err != nil {
			return nil, err
		}
	}
	control, err := os.Open(controlPath)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	// Without direct I/O each page would be a round trip to the host, and be cached twice.
	config := unix.LoopConfig{Fd: uint32(image.Fd()), Size: blockSize, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO}}
	for n := firstLoop; ; n++ {
		if err := unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, n); err != nil && !errors.Is(err, unix.EEXIST) {
			return nil, fmt.Errorf("add a loop device: %w", err)
		}
		device, err := os.OpenFile(fmt.Sprint("/dev/loop", n), os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		if err = unix.IoctlLoopConfigure(int(device.Fd()), &config); err == nil {
			return device, nil
		}
		if device.Close(); !errors.Is(err, unix.EBUSY) {
			return nil, fmt.Errorf("set up %s: %w", device.Name(), err)
		}
	}
}
