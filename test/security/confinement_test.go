package security

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// A restored VM and a booted one have different files in their jails, and only
// a profile gives a VM a disk.

func TestConfinementOfARestoredSandbox(t *testing.T) {
	b := shell(t, idle)
	b.Bind(built(t, "probe"), "/probe", "ro")
	inspect(t, b, "state", "memory", "modules")
	t.Run("descriptors of the workload", func(t *testing.T) {
		got := strings.Fields(b.In(t).Output("ls /proc/1/fd; ls /proc/$$/fd; true"))
		if !slices.Equal(got, []string{"0", "1", "2", "0", "1", "2"}) {
			t.Errorf("the first process and an exec have the descriptors %v", got)
		}
	})
	t.Run("processes of the guest", func(t *testing.T) {
		got := strings.Fields(b.In(t).Output("cat /proc/[0-9]*/comm; true"))
		if slices.ContainsFunc(got, func(name string) bool { return name != "sleep" && name != "sh" }) {
			t.Errorf("the workload sees %v", got)
		}
	})
	t.Run("devices and ports", func(t *testing.T) {
		got, streams := b.In(t).Output("/probe"), "closed vport"
		if fixture.OnFirecracker() {
			streams = "closed vsock\n"
		}
		if strings.Contains(got, "OPEN") || !strings.Contains(got, streams) || !strings.Contains(got, "closed listener 2") {
			t.Errorf("the probe found:\n%s", got)
		}
	})
}

func TestConfinementOfABootedSandboxWithADisk(t *testing.T) {
	b := shell(t, idle)
	b.Grant("CAP_SYS_ADMIN", "CAP_SYS_RAWIO")
	b.Spec.Linux.Resources.Devices[0].Allow = true
	b.Flags = append(b.Flags, "--warm-start=false", "--profile", "c-build")
	inspect(t, b, "kernel", "initramfs")
	t.Run("the disk", func(t *testing.T) {
		got := b.In(t).Exec(`IFS=: read major minor </sys/block/vda/dev && echo found && mknod /dev/disk b $major $minor && head -c1 /dev/disk`)
		if got.Status == 0 || got.Stdout != "found\n" {
			t.Errorf("got %v", got)
		}
		if disks, _ := os.ReadDir(filepath.Join(fixture.DataDir(), "scratch")); len(disks) > 0 {
			t.Errorf("the disk still has a name on the host: %v", disks)
		}
	})
}

// confinement is what a helper is left with.
type confinement struct {
	name         string
	role         role
	capabilities []int
	// asRoot is for the file server, which acts for every user of the guest.
	asRoot     bool
	namespaces []string
	// root lists all that its root folder may hold. With nil, it is the host's.
	root []string
}

func confinements(jailed []string) []confinement {
	all := []string{"mnt", "pid", "net", "ipc", "uts"}
	hypervisor := confinement{name: "VMM", role: vmm, namespaces: all}
	if fixture.OnFirecracker() {
		hypervisor.root = append([]string{"api.sock", "vsock.sock", "dev", "run", "sys", "firecracker", "firecracker.pid", "scratch"}, jailed...)
	}
	return []confinement{
		hypervisor,
		{name: "monitor", role: monitor, capabilities: []int{unix.CAP_NET_ADMIN}, namespaces: all, root: []string{"proc"}},
		{name: "stand-in", role: standIn, namespaces: []string{"mnt"}, root: []string{}},
		{
			name: "file server", role: fileServer, asRoot: true, namespaces: all, root: []string{},
			capabilities: []int{unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_SETUID, unix.CAP_SETGID, unix.CAP_SETFCAP},
		},
	}
}

// inspect starts a container with an exec, and looks at its host processes.
// jailed names the host's files that Firecracker's jail should have.
func inspect(t *testing.T, b *fixture.Bundle, jailed ...string) {
	// The runtime inherits a descriptor and a group, as from a careless engine.
	stray := filepath.Join(b.Dir, "stray")
	file, err := os.Create(stray)
	fixture.Check(t, err)
	defer file.Close()
	// A low number would be overwritten by those that the helpers are given.
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD, 200)
	fixture.Check(t, err)
	defer unix.Close(fd)
	fixture.Check(t, syscall.Setgroups([]int{4242}))
	b.Start()
	b.Detach("exec", "--detach", b.ID, "sleep", "86400")

	for _, c := range confinements(jailed) {
		t.Run(c.name, func(t *testing.T) {
			pid := find(t, c.role)
			c.checkThreads(t, pid)
			c.checkView(t, pid)
			checkDescriptors(t, pid, stray)
			if !slices.Contains(b.In(t).HostPIDs(), pid) {
				t.Error("it is outside the container's cgroup")
			}
		})
	}
	t.Run("users", func(t *testing.T) {
		if uid := statusOf(proc(find(t, vmm), "status"))["Uid"]; uid == statusOf(proc(find(t, monitor), "status"))["Uid"] {
			t.Errorf("the VMM shares the user %s with the monitor", uid)
		}
	})
	t.Run("host cgroup", func(t *testing.T) { checkCgroup(t, b.ID) })
	t.Run("files of the VMM", func(t *testing.T) { checkVMMFiles(t, b, jailed) })
}

func (c confinement) checkThreads(t *testing.T, pid int) {
	mask := 0
	for _, capability := range c.capabilities {
		mask |= 1 << capability
	}
	some, none := fmt.Sprintf("%016x", mask), fmt.Sprintf("%016x", 0)
	want := map[string]string{"CapEff": some, "CapPrm": some, "CapInh": none, "CapAmb": none, "NoNewPrivs": "1", "Seccomp": "2", "Groups": ""}
	threads, _ := filepath.Glob(proc(pid, "task/*/status"))
	if len(threads) == 0 {
		t.Fatal("it has ended")
	}
	for _, thread := range threads {
		status := statusOf(thread)
		if len(status) == 0 {
			continue // The thread has ended.
		}
		for field, value := range want {
			if status[field] != value {
				t.Errorf("thread %s has %s %q, want %q", status["Name"], field, status[field], value)
			}
		}
		for id := range strings.FieldsSeq(status["Uid"] + " " + status["Gid"]) {
			if number, _ := strconv.Atoi(id); !c.asRoot && number < 1<<30 {
				t.Errorf("thread %s has the id %s, which may be someone else's", status["Name"], id)
			}
		}
	}
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

func (c confinement) checkView(t *testing.T, pid int) {
	for _, kind := range c.namespaces {
		others := []int{os.Getpid()}
		// Firecracker opens its tap by name, in the monitor's network namespace.
		if c.role != monitor && (c.role != vmm || kind != "net" || !fixture.OnFirecracker()) {
			others = append(others, find(t, monitor))
		}
		for _, other := range others {
			if sameFile(proc(pid, "ns/"+kind), proc(other, "ns/"+kind)) {
				t.Errorf("it shares its %s namespace with %s", kind, commandLine(other))
			}
		}
	}
	if c.root == nil {
		return
	}
	entries, err := os.ReadDir(proc(pid, "root"))
	fixture.Check(t, err)
	for _, entry := range entries {
		if !slices.Contains(c.root, entry.Name()) {
			t.Errorf("its root holds %s", entry.Name())
		}
	}
	// Engines know the pids of these, and some copy files to /proc/PID/root.
	if c.role == monitor || c.role == standIn {
		if err := unix.Access(proc(pid, "root"), unix.W_OK); !errors.Is(err, unix.EROFS) {
			t.Errorf("its root is not read-only: %v", err)
		}
	}
}

func checkDescriptors(t *testing.T, pid int, stray string) {
	links, _ := filepath.Glob(proc(pid, "fd/*"))
	for _, link := range links {
		target, _ := os.Readlink(link)
		if sameFile(link, stray) {
			t.Error("it has a descriptor that the engine leaked")
		}
		if sameFile(link+strings.Repeat("/..", 32), "/") {
			t.Errorf("its descriptor of %s leads to the host's root", target)
		}
	}
}

// hostLimits returns the "memory" and "pids" limits of a container's cgroup.
func hostLimits(id string) map[string]int64 {
	limits := map[string]int64{}
	for _, dir := range cgroupsNamed(id) {
		for file, kind := range map[string]string{"memory.max": "memory", "memory.limit_in_bytes": "memory", "pids.max": "pids"} {
			if content, err := os.ReadFile(filepath.Join(dir, file)); err == nil {
				limits[kind], _ = strconv.ParseInt(strings.TrimSpace(string(content)), 10, 64)
			}
		}
	}
	return limits
}

func checkCgroup(t *testing.T, id string) {
	if limits := hostLimits(id); limits["memory"] <= 0 || limits["memory"] > 16<<30 || limits["pids"] <= 0 {
		t.Errorf("got the limits %v", limits)
	}
}

// checkVMMFiles checks that the VMM can change nothing that a later VM starts from.
func checkVMMFiles(t *testing.T, b *fixture.Bundle, jailed []string) {
	pid := find(t, vmm)
	shared, _ := filepath.Glob(filepath.Join(filepath.Dir(b.Program), "guest", "*"))
	templates, _ := filepath.Glob(filepath.Join(fixture.DataDir(), "templates", "*", "*"))
	if slices.Contains(jailed, "memory") && len(templates) == 0 {
		t.Error("there is no template")
	}
	links, _ := filepath.Glob(proc(pid, "fd/*"))
	for _, path := range append(shared, templates...) {
		var stat unix.Stat_t
		if fixture.Check(t, unix.Stat(path, &stat)); stat.Uid >= 1<<30 || stat.Gid >= 1<<30 || stat.Mode&0o002 != 0 {
			t.Errorf("%s has the owner %d:%d and the mode %o", path, stat.Uid, stat.Gid, stat.Mode)
		}
		for _, link := range links {
			// A link's mode is that in which its file is open.
			if info, err := os.Lstat(link); err == nil && info.Mode()&0o200 != 0 && sameFile(link, path) {
				t.Errorf("the VMM has %s open for writing", path)
			}
		}
	}
	if !fixture.OnFirecracker() {
		return
	}
	for _, name := range jailed {
		if err := unix.Access(proc(pid, "root/"+name), unix.W_OK); !errors.Is(err, unix.EROFS) {
			t.Errorf("the jail's %s is not on a read-only mount: %v", name, err)
		}
	}
}

const egressProxy role = `^csbx-egress-proxy`

func TestConfinementOfTheEgressProxy(t *testing.T) {
	b := shell(t, "echo up; "+idle)
	b.Flags = append(b.Flags, "--allow-egress", "one.test:443")
	pinNetwork(t, b)
	expectClean := watchHost(t, b)
	first := b.Start()
	first.AwaitOutput("up")
	// It answers only once it is confined.
	b.Must("update", "--allow-egress", "one.test:443", b.ID)

	pid := find(t, egressProxy)
	c := confinement{role: egressProxy, namespaces: []string{"mnt", "pid", "ipc", "uts"}, root: []string{}}
	c.checkThreads(t, pid)
	c.checkView(t, pid)
	if mounts := fixture.ReadFile(t, proc(pid, "mountinfo")); strings.Count(mounts, "\n") != 1 {
		t.Errorf("it has the mounts\n%s", mounts)
	}
	descriptors, err := os.ReadDir(proc(pid, "fd"))
	fixture.Check(t, err)
	for _, fd := range descriptors {
		if target, _ := os.Readlink(proc(pid, "fd/"+fd.Name())); strings.HasPrefix(target, "/") {
			t.Errorf("it has %s open", target)
		}
	}
	if !slices.Contains(b.HostPIDs(), pid) {
		t.Error("it is outside the container's cgroup")
	}

	fixture.Check(t, unix.Kill(pid, unix.SIGKILL))
	got := first.Wait()
	if expectFailure(t, got, "the egress proxy died"); got.Status != statusLost {
		t.Errorf("got %v", got)
	}
	b.Must("delete", b.ID)
	expectClean()
}
