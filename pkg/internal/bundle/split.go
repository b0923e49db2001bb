package bundle

import (
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol"
)

// Split is a spec, divided at the VM's boundary.
type Split struct {
	// Guest is what the guest runs. It holds no path of the host.
	Guest *specs.Spec

	// Root is the root folder on the host.
	Root      string
	RootFlags protocol.RootFlags
	// Shares, SharedMemory and Rebinds are the bind mounts, by index in Guest.Mounts.
	// A rebind shows the container's own mounts, so its source is a path in there.
	Shares       map[int]Share
	SharedMemory map[int]protocol.SharedMemory
	Rebinds      map[int]string
	// Namespaces holds the paths of the namespaces that the container joins.
	Namespaces map[specs.LinuxNamespaceType]string
	// Hooks run on the host, in the cgroup CgroupsPath.
	Hooks       specs.Hooks
	CgroupsPath string
	// Resources is all of the limits, folded. See [GuestResources] and [HostResources].
	Resources specs.LinuxResources
	// Notes says what was left out, for the log.
	Notes []string
}

// Share is a file or folder of the host that the guest mounts.
type Share struct {
	Source              string
	Recursive, ReadOnly bool
	// Public is for a bind that has the option [PublicOption].
	Public bool
}

// NewSplit splits the spec of the bundle in dir, which it takes over. It
// refuses by name what cannot work in a VM.
func NewSplit(dir string, spec *specs.Spec, host Host) (*Split, error) {
	p := &splitter{dir: dir, host: host, Split: &Split{
		Guest:        spec,
		Shares:       map[int]Share{},
		SharedMemory: map[int]protocol.SharedMemory{},
		Rebinds:      map[int]string{},
		Namespaces:   map[specs.LinuxNamespaceType]string{},
	}}
	for _, step := range []func() error{
		p.refuseHostFeatures, p.splitLabels, p.splitNamespaces, p.splitIPC, p.splitRoot, p.splitMounts,
		p.splitOwnKernel, p.splitDevices, p.splitHooks, p.splitResources,
	} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return p.Split, nil
}

type splitter struct {
	*Split
	dir  string
	host Host
	// sharesIPC says that the spec has the host's IPC namespace, or another container's.
	sharesIPC bool
}

// refuse words the error for a setting that cannot cross into a VM.
func refuse(what, instead string) error {
	return fmt.Errorf("%s cannot be used in a VM; %s", what, instead)
}

const useRunc = "run this container with runc"

func (p *splitter) refuseHostFeatures() error {
	linux := p.Guest.Linux
	switch {
	case linux.IntelRdt != nil:
		return refuse("linux.intelRdt", "remove it, or "+useRunc)
	case len(linux.NetDevices) > 0:
		return refuse("a network device of the host (linux.netDevices)", "use a bridge network")
	case linux.Seccomp != nil && linux.Seccomp.ListenerPath != "":
		return refuse("a seccomp listener on the host (linux.seccomp.listenerPath)", "use an action other than SCMP_ACT_NOTIFY")
	}
	return nil
}

func (p *splitter) splitLabels() error {
	notes, err := StripLabels(p.Guest.Process)
	p.Notes = append(p.Notes, notes...)
	if label := p.Guest.Linux.MountLabel; label != "" {
		p.Notes = append(p.Notes, fmt.Sprintf("the SELinux mount label %q is not applied in the guest; the VM takes its place", label))
		p.Guest.Linux.MountLabel = ""
	}
	return err
}

// StripLabels removes a process's AppArmor profile and SELinux label, which
// are the host kernel's. It refuses an AppArmor profile that someone chose.
func StripLabels(process *specs.Process) (notes []string, err error) {
	switch profile := process.ApparmorProfile; {
	case profile == "" || profile == "unconfined":
	case isDefaultAppArmor(profile):
		notes = append(notes, fmt.Sprintf("the default AppArmor profile %q is not applied in the guest; the VM takes its place", profile))
	default:
		return nil, refuse(fmt.Sprintf("the custom AppArmor profile %q", profile), "use the engine's default, a seccomp profile, or a csbx profile")
	}
	if process.SelinuxLabel != "" {
		notes = append(notes, fmt.Sprintf("the SELinux label %q is not applied in the guest; the VM takes its place", process.SelinuxLabel))
	}
	process.ApparmorProfile, process.SelinuxLabel = "", ""
	return notes, nil
}

func isDefaultAppArmor(profile string) bool {
	return strings.HasPrefix(profile, "containers-default-") ||
		slices.Contains([]string{"docker-default", "nerdctl-default", "cri-containerd.apparmor.d", "crio-default"}, profile)
}

// hostNamespaceRemedies lists the namespaces that must not be the host's.
var hostNamespaceRemedies = []struct {
	kind          specs.LinuxNamespaceType
	name, instead string
}{
	{specs.NetworkNamespace, "the host network (--network host, hostNetwork)", "use a bridge network and publish ports"},
	{specs.PIDNamespace, "the host's pid namespace (--pid host, hostPID)", "remove that option, or " + useRunc},
}

func (p *splitter) splitNamespaces() error {
	linux := p.Guest.Linux
	has := func(kind specs.LinuxNamespaceType) bool {
		return slices.ContainsFunc(linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == kind })
	}
	for i, namespace := range linux.Namespaces {
		if namespace.Path != "" {
			p.Namespaces[namespace.Type] = namespace.Path
			linux.Namespaces[i].Path = ""
		}
	}
	for _, remedy := range hostNamespaceRemedies {
		if path := p.Namespaces[remedy.kind]; !has(remedy.kind) || path != "" && p.host.IsOwnNamespace(path) {
			return refuse(remedy.name, remedy.instead)
		}
	}
	if !has(specs.UTSNamespace) && p.Guest.Hostname == "" {
		// The nearest thing to the host's UTS namespace is a copy of it.
		p.Guest.Hostname = p.host.Name
	}
	// Without these the container would share the agent's. Engines on cgroup
	// v1 ask for no cgroup namespace, and still expect their own at /sys/fs/cgroup.
	for _, kind := range []specs.LinuxNamespaceType{specs.UTSNamespace, specs.MountNamespace, specs.CgroupNamespace} {
		if !has(kind) {
			linux.Namespaces = append(linux.Namespaces, specs.LinuxNamespace{Type: kind})
		}
	}
	return nil
}

// splitHooks keeps on the host all hooks whose programs are the host's.
func (p *splitter) splitHooks() error {
	if hooks := p.Guest.Hooks; hooks != nil {
		p.Hooks, p.Guest.Hooks = *hooks, &specs.Hooks{StartContainer: hooks.StartContainer}
		p.Hooks.StartContainer = nil
	}
	if p.Guest.Hooks == nil || len(p.Guest.Hooks.StartContainer) == 0 {
		// Only a hook would read them, and they tell of the host.
		p.Guest.Annotations = nil
	}
	return nil
}

func (p *splitter) splitResources() (err error) {
	linux := p.Guest.Linux
	p.CgroupsPath, linux.CgroupsPath = linux.CgroupsPath, ""
	if p.Resources, err = Fold(*linux.Resources); err != nil {
		return err
	}
	linux.Resources = GuestResources(p.Resources)
	if memory := p.Resources.Memory; memory != nil && memory.DisableOOMKiller != nil && *memory.DisableOOMKiller {
		p.Notes = append(p.Notes, "the OOM killer cannot be disabled under the guest's cgroup v2")
	}
	return nil
}
