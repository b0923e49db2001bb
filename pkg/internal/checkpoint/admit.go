package checkpoint

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/protocol"
)

// Request is what a restore would put the saved container under.
type Request struct {
	VMM           settings.VMM
	CPU           CPU
	Terms         Terms
	Profile       string
	ProfileOrigin []string
}

// Admit refuses a host that cannot load the checkpoint, and settings that the
// saved container could not take on.
func (i *Image) Admit(r Request) error {
	if err := i.admit(r); err != nil {
		return i.refuse(err)
	}
	return nil
}

func (m *Manifest) admit(r Request) error {
	if m.Protocol != protocol.Version {
		return fmt.Errorf("its guest speaks protocol %d, and this csbx speaks %d; use the csbx that made it", m.Protocol, protocol.Version)
	}
	if m.VMM != r.VMM {
		return fmt.Errorf("it was made on the VMM %s, and this runtime is set to %s; restore it with --vmm %[1]s", m.VMM, r.VMM)
	}
	if err := m.CPU.fits(r.CPU); err != nil {
		return err
	}
	switch same := slices.Equal(m.ProfileOrigin, r.ProfileOrigin); {
	case !same && m.Profile == r.Profile:
		return fmt.Errorf("the profile %s is not as it was when the saved container was made; put it back", m.Profile)
	case !same:
		return fmt.Errorf("the saved container's profile is %s, and this one's is %s; restore it with the same", cmp.Or(m.Profile, "none"), cmp.Or(r.Profile, "none"))
	}
	if names := m.Terms.unlike(r.Terms); len(names) > 0 {
		return fmt.Errorf("the bundle differs from the saved container's in %s, which a running container cannot change", strings.Join(names, ", "))
	}
	return nil
}
