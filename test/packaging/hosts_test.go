package packaging

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// furnish makes a root of BusyBox, mke2fs and the VMM, with the libraries that those link.
const furnish = `mkdir root; mount -t tmpfs -o mode=0755 root root; cp -a "$0/." root; cp "$1"/csbx-*-linux-*.tar.gz "$2" root
	add() { for file in "$@" $(ldd "$@" | grep -o '/[^ :]* ' | sort -u); do install -D "$file" "root$file"; done; }
	add "$(command -v mke2fs)"
	if [ "$CSBX_VMM" = firecracker ]; then
		install -D -t root/usr/local/bin "$CSBX_FIRECRACKER_DIR/firecracker" "$CSBX_FIRECRACKER_DIR/jailer"
	else
		add "$(command -v qemu-system-x86_64)" $(find /usr/lib/*/qemu -name 'accel-tcg-x86_64.so')
		cp -R --parents /usr/share/qemu /usr/share/seabios root
	fi
	for dir in dev proc sys; do mount --rbind /$dir root/$dir; done`

func TestTheTarballNeedsNothingOfDebians(t *testing.T) {
	dist, h := distDir(t), daemon.NewHost(t)
	h.Must(t, "sh", "-ec", furnish, daemon.Cached(t, "roots/busybox"), dist, fixture.Compile(t, "hello", helloSource))
	inRoot := func(script string) string {
		t.Helper()
		const enter = `cd root; pivot_root . .; umount -l .; cd /; exec env -i PATH=/usr/local/bin:/usr/bin:/bin CSBX_BOOT_TIMEOUT="$CSBX_BOOT_TIMEOUT" CSBX_KERNEL_ARGS="$CSBX_KERNEL_ARGS" sh -ec "$0"`
		return h.Must(t, "unshare", "--mount", "sh", "-ec", "PATH=$PATH:/bin; "+enter, script)
	}
	inRoot("test ! -e /etc/os-release; mkdir -p /usr/local; tar -xzf csbx-*.tar.gz --strip-components=1 -C /usr/local; csbx-runtime install --vmm " + os.Getenv("CSBX_VMM"))
	wantIn(t, inRoot("csbx-runtime check"), "ok    warm start", "ok    nftables", "ok    mke2fs")

	// Each of these records the guest's kernel.
	kernel := inRoot("csbx-runtime --version | sed -n 's/^guest kernel: //p'")
	wantIn(t, inRoot("cat /usr/local/share/doc/csbx/NOTICES"), "Linux "+kernel+",")
	fixture.Expect(t, "the field of the .deb", h.Must(t, "sh", "-c", `dpkg-deb --field "$0"/csbx_*.deb Guest-Kernel`, dist), kernel)

	fixture.Expect(t, "under a profile", inRoot("mkdir /job; cp hello /job; cd /job; csbx-runtime do -- /.csbx/run ./hello"), "hello from "+kernel)
	fixture.Expect(t, "from a bundle", inRoot(`mkdir -p /bundle/rootfs; cd /bundle; cp /hello rootfs/sh; csbx-runtime spec
		sed -i 's/"terminal": true/"terminal": false/; s,"sh","/sh",' config.json; csbx-runtime run job`), "hello from "+kernel)
}

func TestTheWorkflowsTrialOfDocker(t *testing.T) {
	m := newMachine(t, "sid")
	m.StartContainerd(t, "")
	m.StartDocker(t, daemonJSON)
	m.importGCC(t)
	m.WriteFile(t, m.Dir+"/project/try-docker", fixture.ReadFile(t, filepath.Join(m.checkout, "test/github/try-docker")))
	m.hideCheckout(t)
	output := m.shell(t, "CSBX_VMM="+os.Getenv("CSBX_VMM")+" bash try-docker dist")
	fixture.Expect(t, "the runs on the guest's kernel", strings.Count(output, "it ran on "+m.guestKernel(t, "csbx-runtime")), 2)
}
