package privileged

import (
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestModulesLoadOnDemand(t *testing.T) {
	b := fixture.New(t, fixture.CI, "sleep", "86400")
	b.Grant("CAP_NET_ADMIN")
	b.Start()
	expectOutput(t, b, "test -e /sys/block/vda; ls /sys/fs/ext4", "features") // An ordinary start leaves the disk alone.
	expectOutput(t, b, "iptables -A OUTPUT -p tcp --dport 9 -j DROP; iptables -t nat -A POSTROUTING -j MASQUERADE; iptables -S OUTPUT | tail -n 1",
		"-A OUTPUT -p tcp -m tcp --dport 9 -j DROP")
	expectOutput(t, b, "ip link add v0 type veth; tc qdisc add dev v0 root netem delay 5ms; tc qdisc show dev v0 | grep -o 'delay 5ms'", "delay 5ms")
	expectOutput(t, b, "ip link add x0 type absent 2>&1 || true", "Error: Unknown device type.")
	expectOutput(t, b, "test ! -e /dev/loop0; mknod /dev/disk b 254 0; head -c 1 /dev/disk 2>&1 | grep -o 'not permitted'", "not permitted")
}

func TestNothingLoadsUnderAProfile(t *testing.T) {
	b := newJob(t, fixture.Busybox, "sh", "-c", "cat /proc/sys/kernel/modules_disabled /proc/sys/kernel/modprobe; ls /sys/block; ls /dev | grep -e loop -e kmsg")
	b.Flags = []string{"--profile", "c-build"}
	if got := b.Run(); got.Stdout != "1\n\nvda\n" {
		t.Errorf("got %v", got)
	}
}

func TestAPrivilegedJobHasTheGuestsKernel(t *testing.T) {
	b := newJob(t, fixture.CI, "sleep", "86400")
	// The machine may have none, and the guest must not get it anyway.
	fixture.Check(t, unix.Mount("modules", "/usr/lib", "overlay", 0, "lowerdir="+withModules(t)+":/usr/lib"))
	b.Bind("/usr/lib/modules", "/lib/modules", "ro")
	b.Start()
	fixture.Check(t, unix.Unmount("/usr/lib", unix.MNT_DETACH))
	for script, want := range map[string]string{
		"echo '<1>from the job' >/dev/kmsg; dmesg | grep -o 'from the job'":                                                                       "from the job",
		"truncate -s 8M /disk.img; mkfs.ext4 -q /disk.img; mount -o loop /disk.img /mnt; ls /mnt; umount /mnt":                                    "lost+found",
		"mksquashfs /etc/skel /skel.img -quiet -no-progress; mount /skel.img /srv; ls -A /srv | grep profile; umount /srv":                        ".profile",
		"mount -t binfmt_misc none /opt; echo :t:E::t::/bin/cat: >/opt/register; echo ran >/a.t; chmod +x /a.t; /a.t":                             "ran",
		"test ! -e /lib/modules/of-the-host; modprobe br_netfilter; cat /proc/sys/net/bridge/bridge-nf-call-iptables":                             "1",
		"mknod /dev/vda b $(tr : ' ' </sys/block/vda/dev); blockdev --setrw /dev/vda; dd of=/dev/vda count=1 </bin/sh conv=fsync || echo refused": "refused",
	} {
		expectOutput(t, b, script, want)
	}
}

func withModules(t *testing.T) string {
	dir := t.TempDir()
	fixture.WriteFile(t, filepath.Join(dir, "modules", "of-the-host"), "", 0o644)
	return dir
}

func TestSystemdWithABindOfTheCgroups(t *testing.T) {
	b := newJob(t, fixture.CI, "/usr/lib/systemd/systemd")
	b.Spec.Process.Env = append(b.Spec.Process.Env, "container=docker")
	b.Spec.Mounts = b.Spec.Mounts[:len(b.Spec.Mounts)-1] // An engine leaves out the mount that the bind replaces.
	tree := "/sys/fs/cgroup"
	if !fixture.InLab() {
		// A hierarchy of the test's own, and never the machine's.
		tree = fixture.Mount(t, t.TempDir(), "cgroup", "none,name="+b.ID)
	}
	b.Bind(tree, "/sys/fs/cgroup", "rw")
	running := b.Start()
	fixture.Eventually(t, "systemd answers", func() bool {
		state := b.Exec("systemctl is-system-running --wait")
		if state.Status == 255 || strings.Contains(state.Stdout, "degraded") {
			t.Fatalf("%v\n%v", state, b.Exec("systemctl status --failed"))
		}
		return state.Stdout == "running\n"
	})
	expectOutput(t, b, fixture.LimitedService.Script, fixture.LimitedService.Output)
	b.Must("kill", b.ID, "37") // SIGRTMIN+3 asks it to halt.
	// This is the status that the kernel gives the init of a namespace that halts.
	if got := running.Wait(); got.Status != 0 && got.Status != 128+int(unix.SIGINT) {
		t.Errorf("got %v", got)
	}
}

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

func TestDockerInDocker(t *testing.T) {
	b := newJob(t, fixture.CI, fixture.PatientDockerd...)
	b.Volume(store)
	daemon := b.Start()
	for _, step := range fixture.InnerDocker {
		if expectOutput(t, b, step.Script, step.Output); t.Failed() {
			t.Fatalf("dockerd said:\n%s", fixture.ReadFile(t, daemon.StderrPath))
		}
	}
}
