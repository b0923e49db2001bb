package privileged

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// The registering process has a mount namespace of its own, as the container of
// an inner engine does.
func TestABinfmtHandlerOutlastsItsMount(t *testing.T) {
	b := newJob(t, fixture.Busybox, "sleep", "86400")
	b.Start()
	if b.Output("cat /proc/sys/kernel/random/boot_id") == fixture.ReadFile(t, "/proc/sys/kernel/random/boot_id") {
		t.Fatal("this is the machine's kernel, which must get no handler")
	}
	expectOutput(t, b, `cd /tmp; echo FOREIGN >program; printf '#!/bin/sh\necho emulated $1' >emulator; chmod +x program emulator
		unshare -m sh -ec 'mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
			echo :foreign:M::FOREIGN::/tmp/emulator: >/proc/sys/fs/binfmt_misc/register; umount /proc/sys/fs/binfmt_misc'
		./program`, "emulated ./program")
}
