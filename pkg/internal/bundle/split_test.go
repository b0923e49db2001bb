package bundle

import (
	"bytes"
	"encoding/json"
	"io/fs"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

var testHost = Host{
	Name: "host-name",
	Inspect: func(path string) (Source, error) {
		source, ok := map[string]Source{
			"/bundle/rootfs": {Type: unix.S_IFDIR},
			"/host/dir":      {Type: unix.S_IFDIR},
			"/host/file":     {Type: unix.S_IFREG},
			"/host/strict":   {Type: unix.S_IFDIR, Flags: unix.ST_RDONLY | unix.ST_NOEXEC},
			"/host/pod/shm":  {Type: unix.S_IFDIR, FileSystem: unix.TMPFS_MAGIC, Identity: "1-2", Capacity: 64 << 20},
			"/dev/shm":       {Type: unix.S_IFDIR, FileSystem: unix.TMPFS_MAGIC},
			"/proc":          {Type: unix.S_IFDIR, FileSystem: unix.PROC_SUPER_MAGIC},
			"/dev/null":      {Type: unix.S_IFCHR, Major: 1, Minor: 3},
			"/dev/sda":       {Type: unix.S_IFBLK, Major: 8},
		}[path]
		if !ok {
			return source, fs.ErrNotExist
		}
		return source, nil
	},
	HasDevice:      func(_ bool, _, minor int64) bool { return minor != 666 },
	IsOwnNamespace: func(path string) bool { return path == "/host/netns" },
}

func bind(source, destination string, options ...string) func(*specs.Spec) {
	return func(s *specs.Spec) {
		s.Mounts = []specs.Mount{{Type: "bind", Source: source, Destination: destination, Options: options}}
	}
}

func namespace(kind specs.LinuxNamespaceType, path string) func(*specs.Spec) {
	return func(s *specs.Spec) {
		s.Linux.Namespaces = slices.DeleteFunc(s.Linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == kind })
		if path != "" {
			s.Linux.Namespaces = append(s.Linux.Namespaces, specs.LinuxNamespace{Type: kind, Path: path})
		}
	}
}

func plan(changes ...func(*specs.Spec)) (*Split, error) {
	spec := specconv.Example()
	for _, change := range changes {
		change(spec)
	}
	return NewSplit("/bundle", spec, testHost)
}

func mustPlan(t *testing.T, changes ...func(*specs.Spec)) *Split {
	t.Helper()
	p, err := plan(changes...)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

var kvm = specs.LinuxDevice{Path: "/dev/kvm", Type: "c", Major: 10, Minor: 232}

func TestWhatCannotCrossIsRefusedByName(t *testing.T) {
	for _, c := range []struct {
		name   string
		change func(*specs.Spec)
	}{
		{"host network", namespace(specs.NetworkNamespace, "")},
		{"host network", namespace(specs.NetworkNamespace, "/host/netns")},
		{"hostPID", namespace(specs.PIDNamespace, "")},
		{"host device /dev/kvm", func(s *specs.Spec) { s.Linux.Devices = []specs.LinuxDevice{kvm} }},
		{"host device /dev/sda", bind("/dev/sda", "/disk")},
		{"the host's proc", bind("/proc", "/host-proc")},
		{"id-mapped mount on /w", bind("/host/dir", "/w", "idmap")},
		{`"ext4" mount on /w`, func(s *specs.Spec) { s.Mounts = []specs.Mount{{Type: "ext4", Destination: "/w"}} }},
		{`AppArmor profile "mine"`, func(s *specs.Spec) { s.Process.ApparmorProfile = "mine" }},
		{"seccomp listener", func(s *specs.Spec) { s.Linux.Seccomp = &specs.LinuxSeccomp{ListenerPath: "/s"} }},
		{"intelRdt", func(s *specs.Spec) { s.Linux.IntelRdt = &specs.LinuxIntelRdt{} }},
		{"netDevices", func(s *specs.Spec) { s.Linux.NetDevices = map[string]specs.LinuxNetDevice{"eth1": {}} }},
		{"limit of 512", func(s *specs.Spec) { s.Mounts = make([]specs.Mount, MaxMounts+1) }},
		{"must be a directory", func(s *specs.Spec) { s.Root.Path = "/host/file" }},
	} {
		if _, err := plan(c.change); err == nil || !strings.Contains(err.Error(), c.name) || !strings.Contains(err.Error(), "; ") {
			t.Errorf("want a refusal that names %s and a remedy, got %v", c.name, err)
		}
	}
}

func TestOrdinaryRunsStartWithANote(t *testing.T) {
	for note, change := range map[string]func(*specs.Spec){
		"docker-default":     func(s *specs.Spec) { s.Process.ApparmorProfile = "docker-default" },
		"containers-default": func(s *specs.Spec) { s.Process.ApparmorProfile = "containers-default-0.50.1" },
		"SELinux label":      func(s *specs.Spec) { s.Process.SelinuxLabel = "system_u:system_r:container_t:s0" },
		"1 host devices are left out": func(s *specs.Spec) {
			s.Linux.Devices = []specs.LinuxDevice{kvm}
			s.Linux.Resources.Devices = []specs.LinuxDeviceCgroup{{Allow: false}, {Allow: true, Access: "rwm"}}
		},
	} {
		p := mustPlan(t, change)
		if len(p.Notes) != 1 || !strings.Contains(p.Notes[0], note) {
			t.Errorf("the notes are %q, want one with %q", p.Notes, note)
		}
		if process := p.Guest.Process; process.ApparmorProfile != "" || process.SelinuxLabel != "" || slices.Contains(p.Guest.Linux.Devices, kvm) {
			t.Errorf("%s: the guest still gets it", note)
		}
	}
}

func TestBindsBecomeShares(t *testing.T) {
	for _, c := range []struct {
		change func(*specs.Spec)
		want   Share
	}{
		{bind("/host/dir", "/w", "rbind"), Share{Source: "/host/dir", Recursive: true}},
		{bind("/host/file", "/w", "ro"), Share{Source: "/host/file", ReadOnly: true}},
		{bind("/host/dir", "/w", "rro", "rw"), Share{Source: "/host/dir", ReadOnly: true}},
		{bind("/host/dir", "/w", "ro", "rw"), Share{Source: "/host/dir"}},
		{bind("/host/strict", "/w"), Share{Source: "/host/strict", ReadOnly: true}},
		{bind("rootfs", "/w"), Share{Source: "/bundle/rootfs"}},
		{bind("/dev/shm", "/dev/shm"), Share{Source: "/dev/shm"}},
	} {
		if got := mustPlan(t, c.change).Shares[0]; got != c.want {
			t.Errorf("got %+v, want %+v", got, c.want)
		}
	}
	if options := mustPlan(t, bind("/host/strict", "/w")).Guest.Mounts[0].Options; !slices.Contains(options, "noexec") {
		t.Errorf("the options %q have lost the source's noexec", options)
	}
	if p := mustPlan(t, bind("/dev/null", "/w")); len(p.Shares) != 0 || p.Guest.Mounts[0].Source != "/dev/null" {
		t.Errorf("/dev/null should be the guest's own: %+v", p.Guest.Mounts)
	}
	want := map[int]protocol.SharedMemory{0: {Key: "1-2", Size: 64 << 20}}
	if p := mustPlan(t, bind("/host/pod/shm", "/dev/shm")); len(p.Shares) != 0 || !reflect.DeepEqual(p.SharedMemory, want) {
		t.Errorf("an engine's /dev/shm should be guest memory: %+v", p)
	}
}

func TestTheGuestLearnsNoPathOfTheHost(t *testing.T) {
	p := mustPlan(t, bind("/host/dir", "/w"), namespace(specs.NetworkNamespace, "/host/pod-netns"), func(s *specs.Spec) {
		s.Hooks = &specs.Hooks{Poststop: []specs.Hook{{Path: "/host/hook"}}}
		s.Linux.CgroupsPath, s.Annotations = "/host/cgroup", map[string]string{"log": "/host/log"}
	})
	if sent, err := json.Marshal(p.Guest); err != nil || bytes.Contains(sent, []byte("/host/")) || bytes.Contains(sent, []byte("rootfs")) {
		t.Errorf("the guest gets %s (%v)", sent, err)
	}
	if len(p.Hooks.Poststop) != 1 || p.CgroupsPath != "/host/cgroup" || p.Namespaces[specs.NetworkNamespace] != "/host/pod-netns" {
		t.Errorf("the host keeps %+v", p)
	}
}

func TestTheContainerNeverSharesTheAgentsNamespaces(t *testing.T) {
	p := mustPlan(t, namespace(specs.UTSNamespace, ""), namespace(specs.MountNamespace, ""), func(s *specs.Spec) { s.Hostname = "" })
	for _, kind := range []specs.LinuxNamespaceType{specs.UTSNamespace, specs.MountNamespace, specs.CgroupNamespace} {
		if !slices.Contains(p.Guest.Linux.Namespaces, specs.LinuxNamespace{Type: kind}) {
			t.Errorf("no %s namespace", kind)
		}
	}
	if p.Guest.Hostname != testHost.Name {
		t.Errorf("the host name is %q", p.Guest.Hostname)
	}
}

const smallest = `{"root":{"path":"rootfs"},"linux":{},"process":{"args":["sh"],"cwd":"/"}}`

func TestRead(t *testing.T) {
	for input, want := range map[string]string{
		smallest:                     "",
		"\ufeff" + smallest + "\r\n": "",
		"":                           "unexpected end",
		"null":                       "no root.path",
		"\xff\xfe{\x00":              "UTF-16",
		smallest + "{}":              "after top-level value",
		"{\n\"hostname\": 1}":        `c.json:2:13: the field "hostname"`,
		`{"root":{"path":"r"}}`:      "no linux section",
		strings.Replace(smallest, `["sh"]`, `[]`, 1):               "process.args is empty",
		strings.Replace(smallest, `"/"`, `"tmp"`, 1):               "not an absolute path",
		strings.Replace(smallest, `"/"`, `"/proc/self/fd/7/x"`, 1): "file descriptor",
	} {
		_, err := Read("c.json", strings.NewReader(input))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", input, err, want)
		}
	}
}

func FuzzConfig(f *testing.F) {
	rich := specconv.Example()
	bind("/host/dir", "/w", "rbind", "ro")(rich)
	rich.Linux.Devices = []specs.LinuxDevice{{Path: "/dev/x", Type: "c", Minor: 666}}
	rich.Linux.Resources = new(limits(128<<20, 50000, "0-1"))
	seed, err := json.Marshal(rich)
	if err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Add([]byte(smallest))
	f.Fuzz(func(t *testing.T, config []byte) {
		spec, err := Read("c.json", bytes.NewReader(config))
		if err != nil {
			return
		}
		p, err := NewSplit("/bundle", spec, testHost)
		if err != nil {
			return
		}
		for i, mount := range p.Guest.Mounts {
			_, shared := p.Shares[i]
			_, memory := p.SharedMemory[i]
			_, rebound := p.Rebinds[i]
			if isBind := mount.Type == "bind" || hasOption(&mount, "bind", "rbind"); isBind && !shared && !memory && !rebound && mount.Source != "/dev/null" {
				t.Errorf("the guest would bind its own %q", mount.Source)
			}
		}
		if size, err := SizeFor(p.Resources, testCapacity); err == nil && (size.MemoryMiB < guestBaseMiB || size.CPUs < 1) {
			t.Errorf("a VM of %+v cannot boot", size)
		}
	})
}
