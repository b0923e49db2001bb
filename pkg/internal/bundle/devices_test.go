package bundle

import (
	"slices"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
)

func TestAFIFOHasNoDeviceNumber(t *testing.T) {
	linux := &specs.Linux{Resources: &specs.LinuxResources{}, Devices: []specs.LinuxDevice{{Path: "/dev/pipe", Type: "p", Major: 8, Minor: 666}}}
	p := splitter{Split: &Split{Guest: &specs.Spec{Linux: linux}}}
	if err := p.splitDevices(); err != nil || !slices.Equal(linux.Devices, []specs.LinuxDevice{{Path: "/dev/pipe", Type: "p"}}) {
		t.Errorf("got %+v (%v)", linux.Devices, err)
	}
}
