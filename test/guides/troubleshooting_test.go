package guides

import (
	"testing"

	"github.com/csbx/csbx/test/internal/manual"
)

var troubleshooting = register(manual.Guide{Path: "docs/guides/troubleshooting.md", Causes: map[string]string{
	"invalid runtime name": `docker run --rm --runtime csbx-unregistered box true`,
	"no firecracker":       `sudo env CSBX_FIRECRACKER_DIR=/none csbx-runtime --vmm firecracker do -- true`,
	"KVM is not available": `mkdir stubs; cp /bin/true stubs/firecracker; cp /bin/true stubs/jailer
		sudo unshare --mount sh -c '[ ! -e /dev/kvm ] || mount --bind -o nodev /dev/kvm /dev/kvm
			CSBX_FIRECRACKER_DIR=$PWD/stubs csbx-runtime --vmm firecracker do -- true'`,
	"did not boot": `sudo env CSBX_BOOT_TIMEOUT=1ms csbx-runtime --warm-start=false do -- true`,
	"host network": `docker run --rm --runtime csbx --network host box true`,
	// The next three share a sandbox.
	"denied system call": `gcc -x c - <<<'long ptrace(int, ...); int main(void) { ptrace(0); }'
		sudo csbx-runtime do --detach --name shared -v "$PWD:/built" -- sleep infinity
		sudo csbx-runtime exec shared /built/a.out`,
	"memory limit": `sudo csbx-runtime update --memory 32m --memory-swap 32m shared; sudo csbx-runtime exec shared dd bs=100M count=1 if=/dev/zero of=/dev/null`,
	"was lost": `sudo csbx-runtime exec shared sh -c 'echo started; exec sleep infinity' | {
			read -r; sudo kill -KILL $(sudo csbx-runtime ps shared | awk '/qemu-system|firecracker/ { print $2 }'); cat; }`,
	"Could not resolve": `sudo csbx-runtime do -- curl -sS https://github.com`,
}})

func TestTroubleshooting(t *testing.T) {
	m := newMachine(t)
	m.pulled(t, "box", "busybox")
	r := m.install(t, troubleshooting)
	r.UpTo("invalid runtime name")
	r.Run(`sudo grep -rq 'csbx: guest ready' /var/lib/csbx/consoles; mkdir work; cd work`)
	r.Finish()
}
