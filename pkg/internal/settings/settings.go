// Package settings reads the operator's configuration. A flag beats the
// environment, which beats the file.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/stricttoml"
)

const (
	// DefaultFile is read if it exists, when no other file is named.
	DefaultFile = "/etc/csbx/config.toml"
	// DefaultDataDir is the default of data_dir.
	DefaultDataDir = "/var/lib/csbx"

	maxFileSize      = 1 << 20
	minDefaultMemory = 192 << 20
	minMaxMemory     = 16 << 20

	// defaultBootTimeout leaves room for a loaded host, and still ends with its own
	// message before the 2 minutes that a kubelet gives a request.
	defaultBootTimeout  = 90 * time.Second
	quickBootTimeout    = 15 * time.Second
	emulatedBootTimeout = 5 * time.Minute
)

// VMM names a virtual machine monitor.
type VMM string

// The VMMs.
const (
	Firecracker VMM = "firecracker"
	QEMU        VMM = "qemu"
)

// Settings is the configuration in force.
type Settings struct {
	VMM            VMM    `toml:"vmm"`
	FirecrackerDir string `toml:"firecracker_dir"`
	Kernel         string `toml:"kernel"`
	KernelArgs     string `toml:"kernel_args"`
	Initramfs      string `toml:"initramfs"`
	DataDir        string `toml:"data_dir"`
	WarmStart      bool   `toml:"warm_start"`
	// DefaultMemory, if set, is the memory of a guest whose container has no limit.
	DefaultMemory stricttoml.Size `toml:"default_memory"`
	// MaxMemory is the most that such a container can use. Zero means the host's.
	MaxMemory stricttoml.Size `toml:"max_memory"`
	// MaxCPUs caps a VM's vCPUs. Zero means the host's count.
	MaxCPUs     int                 `toml:"max_cpus"`
	BootTimeout stricttoml.Duration `toml:"boot_timeout"`
	Profile     string              `toml:"profile"`
	// AllowEgress is nil when the operator has not restricted the network.
	AllowEgress []string `toml:"allow_egress"`
	// ForwardSockets are patterns for the host's sockets that work where they are mounted.
	ForwardSockets []string `toml:"forward_sockets"`
	// DiskPaths is nil for the default. See [Settings.DiskMountPoints].
	DiskPaths []string `toml:"disk_paths"`
	Debug     bool     `toml:"debug"`
	// HostEgress is an option of the Go API, which no file sets.
	HostEgress bool `toml:"-"`

	bootTimeoutIsSet bool
}

// Flags holds what the command line set. Zero values leave a setting alone.
type Flags struct {
	File        string
	VMM         VMM
	Profile     string
	AllowEgress []string
	WarmStart   *bool
	Debug       bool
}

// Load merges the defaults, the file, the environment and the flags.
func Load(flags Flags, getenv func(string) string) (*Settings, error) {
	s := &Settings{VMM: Firecracker, DataDir: DefaultDataDir, WarmStart: true}
	if err := s.readFile(cmp.Or(flags.File, getenv("CSBX_CONFIG"))); err != nil {
		return nil, err
	}
	if err := s.readEnvironment(getenv); err != nil {
		return nil, err
	}
	s.VMM = cmp.Or(flags.VMM, s.VMM)
	s.Profile = cmp.Or(flags.Profile, s.Profile)
	s.Debug = s.Debug || flags.Debug
	if flags.AllowEgress != nil {
		s.AllowEgress = flags.AllowEgress
	}
	if flags.WarmStart != nil {
		s.WarmStart = *flags.WarmStart
	}
	if s.bootTimeoutIsSet = s.BootTimeout != 0; !s.bootTimeoutIsSet {
		s.BootTimeout = stricttoml.Duration(defaultBootTimeout)
		if s.VMM == QEMU {
			s.BootTimeout = stricttoml.Duration(emulatedBootTimeout)
		}
	}
	return s, s.check()
}

// DiskMountPoints are those at which a privileged container's volume holds a
// real file system. By default they are where Docker, containerd, Podman,
// Buildah, BuildKit and k3s keep layers, for root and for their images' users.
func (s *Settings) DiskMountPoints() []string {
	if s.DiskPaths != nil {
		return s.DiskPaths
	}
	return []string{
		"/var/lib/docker", "/var/lib/containerd", "/var/lib/containers", "/var/lib/containers/storage", "/var/lib/buildkit",
		"/var/lib/rancher/k3s", "/home/rootless/.local/share/docker", "/home/user/.local/share/buildkit",
		"/home/podman/.local/share/containers", "/home/build/.local/share/containers",
	}
}

func (s *Settings) readFile(named string) error {
	path := cmp.Or(named, DefaultFile)
	file, err := os.Open(path)
	if named == "" && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	if len(data) > maxFileSize {
		return fmt.Errorf("%s is larger than 1 MiB, which no configuration is", path)
	}
	if err := stricttoml.Decode(path, data, s); err != nil {
		return err
	}
	// The current folder may be the very project that the profile is to confine.
	if profile.IsPath(s.Profile) && !filepath.IsAbs(s.Profile) {
		s.Profile, err = filepath.Abs(filepath.Join(filepath.Dir(path), s.Profile))
	}
	return err
}

func (s *Settings) readEnvironment(getenv func(string) string) (err error) {
	s.VMM = cmp.Or(VMM(getenv("CSBX_VMM")), s.VMM)
	s.FirecrackerDir = cmp.Or(getenv("CSBX_FIRECRACKER_DIR"), s.FirecrackerDir)
	s.Kernel = cmp.Or(getenv("CSBX_KERNEL"), s.Kernel)
	s.KernelArgs = cmp.Or(getenv("CSBX_KERNEL_ARGS"), s.KernelArgs)
	s.DataDir = cmp.Or(getenv("CSBX_DATA_DIR"), s.DataDir)
	if value := getenv("CSBX_WARM_START"); value != "" {
		if s.WarmStart, err = strconv.ParseBool(value); err != nil {
			return fmt.Errorf("CSBX_WARM_START is %q; use true or false", value)
		}
	}
	if value := getenv("CSBX_BOOT_TIMEOUT"); value != "" {
		if err := s.BootTimeout.UnmarshalText([]byte(value)); err != nil {
			return fmt.Errorf("CSBX_BOOT_TIMEOUT: %w", err)
		}
	}
	return nil
}

func (s *Settings) check() error {
	switch {
	case s.VMM != Firecracker && s.VMM != QEMU:
		return fmt.Errorf("unknown VMM %q; use %s or %s", s.VMM, Firecracker, QEMU)
	case s.DefaultMemory != 0 && s.DefaultMemory < minDefaultMemory:
		return fmt.Errorf("default_memory is %d bytes; a guest needs at least %d MiB", s.DefaultMemory, minDefaultMemory>>20)
	case s.MaxMemory != 0 && s.MaxMemory < minMaxMemory:
		return fmt.Errorf(`max_memory is %d bytes; write at least %d MiB, with its unit, such as "8GiB"`, s.MaxMemory, minMaxMemory>>20)
	case s.MaxCPUs < 0 || s.BootTimeout < 0:
		return errors.New("max_cpus and boot_timeout cannot be negative")
	case s.DataDir == "":
		return errors.New("data_dir is empty; remove the key, or name a directory")
	}
	if i := slices.IndexFunc(s.DiskPaths, func(path string) bool { return !filepath.IsAbs(path) }); i >= 0 {
		return fmt.Errorf("disk_paths has %q; name a mount point in the container by its absolute path", s.DiskPaths[i])
	}
	// Engines run the runtime in the bundle, which must not decide these.
	for _, path := range []string{s.FirecrackerDir, s.Kernel, s.Initramfs, s.DataDir} {
		if path != "" && !filepath.IsAbs(path) {
			return fmt.Errorf("the configured path %q is relative; make it absolute", path)
		}
	}
	return checkSockets(s.ForwardSockets)
}

// checkSockets refuses an entry that no socket's real path could match.
func checkSockets(patterns []string) error {
	for _, pattern := range patterns {
		// Unlike filepath.Match, this one looks at the whole pattern.
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("forward_sockets has %q, which is not a pattern; put a backslash before a [ that is part of a name", pattern)
		}
		if !path.IsAbs(pattern) || pattern != path.Clean(strings.TrimSpace(pattern)) || strings.Contains(pattern, "$") || strings.Contains(pattern, "**") {
			return fmt.Errorf(`forward_sockets has %q; write a socket's whole path, such as "/run/user/*/agent.sock", with no variable, ** or extra slash`, pattern)
		}
	}
	return nil
}

// QuickBootTimeout is for someone who waits to hear whether KVM works at all.
func (s *Settings) QuickBootTimeout() time.Duration {
	if s.bootTimeoutIsSet || s.VMM == QEMU {
		return time.Duration(s.BootTimeout)
	}
	return quickBootTimeout
}

// ReportDir holds the journal of each container, also after its deletion.
func (s *Settings) ReportDir() string { return filepath.Join(s.DataDir, "reports") }

// TemplateDir holds the snapshots for warm starts.
func (s *Settings) TemplateDir() string { return filepath.Join(s.DataDir, "templates") }

// UnpackedDir holds the checkpoints that clones run from.
func (s *Settings) UnpackedDir() string { return filepath.Join(s.DataDir, "unpacked") }

// FilterDir holds the compiled filters of profiles.
func (s *Settings) FilterDir() string { return filepath.Join(s.DataDir, "filters") }

// ScratchDir holds a VM's files until the VMM has them.
func (s *Settings) ScratchDir() string { return filepath.Join(s.DataDir, "scratch") }

// ConsoleDir holds the guests' consoles and the VMMs' logs under Debug.
func (s *Settings) ConsoleDir() string { return filepath.Join(s.DataDir, "consoles") }
