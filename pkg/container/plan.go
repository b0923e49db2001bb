package container

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker"
	"github.com/csbx/csbx/pkg/internal/vmm/qemu"
	"github.com/csbx/csbx/pkg/protocol"
)

// creation is all that is decided about a container before anything is made.
type creation struct {
	settings    *settings.Settings
	policy      policy
	plan        *bundle.Plan
	confinement *protocol.Confinement
	joins       map[specs.LinuxNamespaceType]protocol.ContainerID
	machine     vmm.Machine
	record      record
}

// decide reads and checks the bundle and the configuration. It changes nothing.
func (r *Runtime) decide(id, dir string) (_ *creation, err error) {
	n := &creation{}
	if n.settings, err = r.settings(); err != nil {
		return nil, err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	spec, err := bundle.Load(dir)
	if err != nil {
		return nil, err
	}
	n.record = record{
		Format: stateFormat, ID: id, Status: specs.StateCreating, Created: time.Now().UTC(), Bundle: dir,
		Annotations: spec.Annotations, ProcessID: newProcessID(), ReportDir: n.settings.ReportDir(),
	}
	if n.record.Creator, err = hostproc.Identify(os.Getpid()); err != nil {
		return nil, err
	}
	pod := bundle.PodOf(spec.Annotations)
	var sandbox *record
	if pod.Sandbox == "" {
		n.policy, err = choosePolicy(n.settings, spec.Annotations)
	} else if sandbox, err = r.findSandbox(pod.Sandbox); err == nil {
		n.policy, err = chooseMemberPolicy(n.settings, spec.Annotations, sandbox)
	}
	if err != nil {
		return nil, err
	}
	if err := n.split(spec, r.options.SystemdCgroup); err != nil {
		return nil, err
	}
	if sandbox != nil {
		return n, n.decideMember(r, sandbox)
	}
	return n, n.decideVM(pod)
}

func newProcessID() protocol.ProcessID { return protocol.ProcessID(rand.Text()) }

// split puts the spec under its profile, and divides it between host and guest.
func (n *creation) split(spec *specs.Spec, systemd bool) (err error) {
	chosen := n.policy.profile
	if chosen != nil {
		if n.confinement, err = chosen.Apply(spec); err != nil {
			return err
		}
	}
	if n.plan, err = bundle.NewPlan(n.record.Bundle, spec, bundle.LocalHost()); err != nil {
		return err
	}
	r := &n.record
	r.Rootfs, r.Process, r.Resources = n.plan.Root, n.plan.Guest.Process, n.plan.Resources
	r.Cgroup = hostCgroup{Path: n.plan.CgroupsPath, Systemd: systemd}
	if chosen != nil {
		r.Profile, r.Ceiling = chosen.Name, new(r.Resources)
	}
	return nil
}

var processNamespace = regexp.MustCompile(`^/proc/(\d+)/(?:task/\d+/)?ns/\w+$`)

func errForeignNamespace(kind specs.LinuxNamespaceType, path string) error {
	return fmt.Errorf("the %s namespace %s belongs to a container or process outside of this sandbox, and cannot be used in a VM; "+
		"connect the containers by a network, or put them in one pod", kind, path)
}

// decideVM plans the VM of a container that has one of its own.
func (n *creation) decideVM(pod bundle.Pod) (err error) {
	for kind, path := range n.plan.Namespaces {
		// An engine that prepares a network pins it to a file.
		if kind != specs.NetworkNamespace || processNamespace.MatchString(path) {
			return errForeignNamespace(kind, path)
		}
	}
	if _, err := monitor.NewDriver(n.settings.VMM, n.settings.FirecrackerDir); err != nil {
		return err
	}
	if n.machine.Kernel, n.machine.Initramfs, err = n.settings.GuestFiles(); err != nil {
		return err
	}
	vm := &vmRecord{OverheadMiB: firecracker.OverheadMiB, Egress: n.policy.egress, NetworkNamespace: n.plan.Namespaces[specs.NetworkNamespace]}
	if n.settings.VMM == settings.QEMU {
		vm.OverheadMiB = qemu.OverheadMiB
	}
	resources := n.plan.Resources
	if pod.IsSandbox {
		resources, vm.PodResources, vm.Size = pod.Resources, &pod.Resources, pod.Size(n.capacity())
	} else if vm.Size, err = bundle.SizeFor(resources, n.capacity()); err != nil {
		return err
	}
	if chosen := n.policy.profile; chosen != nil {
		if quota := bundle.CPULimit(resources); quota > 0 {
			// So that `make -j$(nproc)` stays within the profile's limits.
			vm.Size.CPUs = min(vm.Size.CPUs, quota)
		}
		if pod.IsSandbox {
			n.confinement.WallClock = 0 // Each of the pod's containers has its own.
		}
		n.machine.Disk = &vmm.Disk{Bytes: chosen.Disk.Bytes, BytesPerSecond: chosen.Disk.BytesPerSecond, IOPS: chosen.Disk.IOPS}
		vm.DiskPath = filepath.Join(n.settings.ScratchDir(), hostproc.BootID()+"-"+string(n.record.ProcessID))
	}
	for i, share := range n.plan.Shares {
		if filepath.Clean(n.plan.Guest.Mounts[i].Destination) == resolvConf {
			vm.ResolvConf = share.Source
		}
	}
	n.machine.MemoryMiB, n.machine.CPUs, n.machine.KernelArgs = vm.Size.MemoryMiB, vm.Size.CPUs, n.settings.KernelArgs
	n.record.VM = vm
	return nil
}

func (n *creation) capacity() bundle.Capacity {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // It fails only on a bad pointer.
	host := bundle.Capacity{
		DefaultMemory: int64(n.settings.DefaultMemory),
		Memory:        int64(info.Totalram) * int64(info.Unit),
		CPUs:          min(runtime.NumCPU(), firecracker.MaxCPUs),
	}
	if n.settings.MaxCPUs > 0 {
		host.CPUs = min(host.CPUs, n.settings.MaxCPUs)
	}
	return host
}

func (r *Runtime) findSandbox(id string) (*record, error) {
	sandbox, err := r.Load(id)
	if err != nil {
		return nil, fmt.Errorf("find the pod's sandbox %s: %w", id, err)
	}
	defer sandbox.Close()
	if vm := sandbox.record.VM; vm == nil || vm.PodResources == nil || sandbox.status() != specs.StateRunning {
		return nil, fmt.Errorf("container %s is not the running sandbox of a pod; start the pod first", id)
	}
	return &sandbox.record, nil
}

// decideMember plans a container that runs in the VM of a pod's sandbox.
func (n *creation) decideMember(r *Runtime, sandbox *record) error {
	n.record.Sandbox, n.record.User = sandbox.ID, sandbox.User
	n.joins = map[specs.LinuxNamespaceType]protocol.ContainerID{}
	for kind, path := range n.plan.Namespaces {
		owner := r.ownerOf(kind, path, sandbox)
		if owner == "" {
			return errForeignNamespace(kind, path)
		}
		n.joins[kind] = protocol.ContainerID(owner)
	}
	if n.joins[specs.NetworkNamespace] == "" {
		return fmt.Errorf("a container of a pod must join the pod's network namespace; name /proc/%d/ns/net", sandbox.StandIn.PID)
	}
	return sandbox.VM.Size.Check(specs.LinuxResources{Memory: n.plan.Resources.Memory})
}

// ownerOf returns the container of a pod that a namespace's path stands for.
func (r *Runtime) ownerOf(kind specs.LinuxNamespaceType, path string, sandbox *record) string {
	match := processNamespace.FindStringSubmatch(path)
	if match == nil {
		if kind == specs.NetworkNamespace && bundle.SameFile(path, sandbox.VM.NetworkNamespace) {
			return sandbox.ID
		}
		return ""
	}
	if match[1] == strconv.Itoa(sandbox.StandIn.PID) {
		return sandbox.ID
	}
	// A debug container joins the pid namespace of the one that it looks at.
	states, _ := r.List()
	for _, state := range states {
		if strconv.Itoa(state.Pid) == match[1] && bundle.PodOf(state.Annotations).Sandbox == sandbox.ID {
			return state.ID
		}
	}
	return ""
}
