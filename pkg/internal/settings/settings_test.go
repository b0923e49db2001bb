package settings

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/internal/stricttoml"
)

type environment map[string]string

func write(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func load(t *testing.T, file string, env environment, flags Flags) (*Settings, error) {
	t.Helper()
	flags.File = write(t, file)
	return Load(flags, func(name string) string { return env[name] })
}

func TestLoad(t *testing.T) {
	seconds := func(n time.Duration) stricttoml.Duration { return stricttoml.Duration(n * time.Second) }
	for _, test := range []struct {
		name, file string
		env        environment
		flags      Flags
		differs    func(*Settings)
	}{
		{name: "defaults", differs: func(*Settings) {}},
		{name: "emulation gets longer to boot", file: `vmm = "qemu"`, differs: func(s *Settings) { s.VMM, s.BootTimeout = QEMU, seconds(300) }},
		{
			name: "every key",
			file: `vmm = "qemu"
firecracker_dir = "/f"
kernel = "/k"
kernel_args = "noxsave"
initramfs = "/i"
data_dir = "/d"
warm_start = false
default_memory = "512m"
max_memory = "1.5 GiB"
max_cpus = 3
boot_timeout = 30
profile = "c-run"
allow_egress = ["example.com:443"]
forward_sockets = ["/tmp/ssh-*/agent.*"]
debug = true`,
			differs: func(s *Settings) {
				*s = Settings{
					VMM: QEMU, FirecrackerDir: "/f", Kernel: "/k", KernelArgs: "noxsave", Initramfs: "/i", DataDir: "/d", DefaultMemory: 512 << 20, MaxMemory: 1536 << 20,
					MaxCPUs: 3, BootTimeout: seconds(30), Profile: "c-run", AllowEgress: []string{"example.com:443"}, Debug: true,
					ForwardSockets: []string{"/tmp/ssh-*/agent.*"}, bootTimeoutIsSet: true,
				}
			},
		},
		{
			name: "every variable beats the file",
			file: "vmm = 'qemu'\nfirecracker_dir = '/0'\nkernel = '/0'\nkernel_args = '0'\ndata_dir = '/0'\nwarm_start = true\nboot_timeout = 1",
			env: environment{
				"CSBX_VMM": "firecracker", "CSBX_FIRECRACKER_DIR": "/f", "CSBX_KERNEL": "/k", "CSBX_KERNEL_ARGS": "a",
				"CSBX_DATA_DIR": "/d", "CSBX_WARM_START": "0", "CSBX_BOOT_TIMEOUT": "2m",
			},
			differs: func(s *Settings) {
				s.FirecrackerDir, s.Kernel, s.KernelArgs, s.DataDir, s.WarmStart, s.BootTimeout = "/f", "/k", "a", "/d", false, seconds(120)
				s.bootTimeoutIsSet = true
			},
		},
		{
			name:    "every flag beats both",
			file:    "profile = 'c-debug'\nallow_egress = ['a.example']",
			env:     environment{"CSBX_VMM": "qemu", "CSBX_WARM_START": "false"},
			flags:   Flags{VMM: Firecracker, Profile: "c-run", AllowEgress: []string{"b.example"}, WarmStart: new(true), Debug: true},
			differs: func(s *Settings) { s.Profile, s.AllowEgress, s.Debug = "c-run", []string{"b.example"}, true },
		},
		{name: "an empty list closes the network", file: "allow_egress = []", differs: func(s *Settings) { s.AllowEgress = []string{} }},
		{name: "saved on Windows", file: "\ufeffmax_cpus = 2\r\ndebug = true\r\n", differs: func(s *Settings) { s.MaxCPUs, s.Debug = 2, true }},
	} {
		t.Run(test.name, func(t *testing.T) {
			want := &Settings{VMM: Firecracker, DataDir: "/var/lib/csbx", WarmStart: true, BootTimeout: seconds(90)}
			test.differs(want)
			if got, err := load(t, test.file, test.env, test.flags); err != nil || !reflect.DeepEqual(got, want) {
				t.Errorf("got %#v, %v\nwant %#v", got, err, want)
			}
		})
	}
}

func TestOnlyTheDefaultBootTimeoutIsCutShortForCheck(t *testing.T) {
	for file, want := range map[string]time.Duration{
		"": 15 * time.Second, "boot_timeout = '90s'": 90 * time.Second, "vmm = 'qemu'": 5 * time.Minute,
	} {
		if s, err := load(t, file, nil, Flags{}); err != nil || s.QuickBootTimeout() != want {
			t.Errorf("%q: got %+v, %v; want %v", file, s, err, want)
		}
	}
}

func TestLoadRefuses(t *testing.T) {
	for _, test := range []struct {
		file string
		env  environment
		want string
	}{
		{file: "\nwarmstart = true", want: `config.toml:2:1: unknown key "warmstart"; the nearest valid key is "warm_start"`},
		{file: "[csbx]\nvmm = 'qemu'", want: `unknown key "csbx"`},
		{file: "vmm = qemu", want: "config.toml:1:7: "},
		{file: "debug = 'yes'", want: "expected true or false"},
		{file: "allow_egress = 'example.com'", want: "expected a list"},
		{file: "forward_sockets = '/run/s'", want: "expected a list"},
		{file: "forward_sockets = ['/run/s', 'unix:///run/s']", want: `has "unix:///run/s"; write a socket's whole path`},
		{file: "forward_sockets = ['/run/user/$UID/s']", want: "no variable"},
		{file: "forward_sockets = ['/run/**']", want: "whole path"},
		{file: "forward_sockets = ['/run/dir/']", want: "whole path"},
		{file: "forward_sockets = ['/run/*/[s']", want: "not a pattern"},
		{file: "vmm = 'kvm'", want: `unknown VMM "kvm"`},
		{file: "default_memory = 512", want: "at least 192 MiB"},
		{file: "max_memory = 8192", want: "with its unit"},
		{file: "max_memory = -1", want: "is not a size"},
		{file: "default_memory = 'lots'", want: "is not a size"},
		{file: "max_cpus = -1", want: "cannot be negative"},
		{file: "disk_paths = ['var/lib/docker']", want: "by its absolute path"},
		{file: "data_dir = ''", want: "data_dir is empty"},
		{file: "kernel = 'vmlinux'", want: "is relative"},
		{file: strings.Repeat("#", maxFileSize+1), want: "larger than 1 MiB"},
		{env: environment{"CSBX_DATA_DIR": "~/csbx"}, want: "is relative"},
		{env: environment{"CSBX_WARM_START": "maybe"}, want: "use true or false"},
		{env: environment{"CSBX_BOOT_TIMEOUT": "soon"}, want: "CSBX_BOOT_TIMEOUT"},
	} {
		if _, err := load(t, test.file, test.env, Flags{}); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%.40q %v: got %v, want %q", test.file, test.env, err, test.want)
		}
	}
}

func TestTheCurrentFolderDoesNotChooseAConfiguredProfile(t *testing.T) {
	for _, name := range []string{"ci.toml", "./ci", "profiles/ci.toml"} {
		file := write(t, "profile = '"+name+"'")
		getenv := func(string) string { return "" }
		want := filepath.Join(filepath.Dir(file), name)
		if got, err := Load(Flags{File: file}, getenv); err != nil || got.Profile != want {
			t.Errorf("%s in the file: got %+v, %v; want the profile %s", name, got, err, want)
		}
		if got, err := Load(Flags{File: file, Profile: name}, getenv); err != nil || got.Profile != name {
			t.Errorf("%s as a flag: got %+v, %v; want it unchanged", name, got, err)
		}
	}
}

func TestWhichFileIsRead(t *testing.T) {
	env := environment{"CSBX_CONFIG": write(t, "max_cpus = 1")}
	getenv := func(name string) string { return env[name] }
	for file, want := range map[string]int{"": 1, write(t, "max_cpus = 2"): 2} {
		if s, err := Load(Flags{File: file}, getenv); err != nil || s.MaxCPUs != want {
			t.Errorf("--config %q: got %+v, %v; want max_cpus %d", file, s, err, want)
		}
	}
	// It may have held a profile, so going on without it would fail open.
	if _, err := Load(Flags{File: filepath.Join(t.TempDir(), "absent")}, getenv); err == nil {
		t.Error("a named file that is missing was accepted")
	}
}

func TestConfiguredGuestFiles(t *testing.T) {
	s := Settings{Kernel: write(t, "kernel"), Initramfs: write(t, "initramfs")}
	if kernel, initramfs, err := s.GuestFiles(); err != nil || kernel != s.Kernel || initramfs != s.Initramfs {
		t.Errorf("got %s, %s, %v", kernel, initramfs, err)
	}
	s.Initramfs = t.TempDir()
	if _, _, err := s.GuestFiles(); err == nil || !strings.Contains(err.Error(), `correct the setting "initramfs"`) {
		t.Errorf("a folder as the initramfs: %v", err)
	}
}

func TestEveryKeyIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../../docs/reference/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	for field := range reflect.TypeFor[Settings]().Fields() {
		if key := field.Tag.Get("toml"); field.IsExported() && key != "-" && !strings.Contains(string(page), "| `"+key+"` |") {
			t.Errorf("docs/reference/configuration.md has no row for %s", key)
		}
	}
}

func TestDiskPathsReplaceTheDefault(t *testing.T) {
	for file, want := range map[string][]string{"disk_paths = []": {}, "disk_paths = ['/store']": {"/store"}} {
		if s, err := load(t, file, nil, Flags{}); err != nil || !reflect.DeepEqual(s.DiskMountPoints(), want) {
			t.Errorf("%s: got %+v, %v", file, s, err)
		}
	}
}
