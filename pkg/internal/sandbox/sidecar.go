package sandbox

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network/egress"
	"github.com/csbx/csbx/pkg/internal/plan"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

// A sidecar is a member that no pod has planned for. It names its sandbox only
// by the network namespace that it joins.

// findNetworkOwner returns the owner of the sandbox whose network namespace a
// spec joins, or nil.
func findNetworkOwner(root state.Root, spec *specs.Spec) (*state.Record, error) {
	i := slices.IndexFunc(spec.Linux.Namespaces, func(n specs.LinuxNamespace) bool { return n.Type == specs.NetworkNamespace && n.Path != "" })
	if i < 0 {
		return nil, nil
	}
	holder := holderIn(living(root), specs.NetworkNamespace, spec.Linux.Namespaces[i].Path)
	if holder == nil {
		return nil, nil
	}
	return findOwner(root, cmp.Or(holder.VMOwner, holder.ID))
}

// living returns the containers that have not stopped.
func living(root state.Root) []state.Record {
	records, _ := root.List(func(error) {}) // One that cannot be read holds nothing.
	return slices.DeleteFunc(records, func(r state.Record) bool { return r.CurrentStatus() == specs.StateStopped })
}

// holderIn returns the container that a namespace's path stands for, or nil.
// Engines name one by its stand-in's pid, or by the file that they pinned it to.
func holderIn(records []state.Record, kind specs.LinuxNamespaceType, path string) *state.Record {
	process := processNamespace.FindStringSubmatch(path)
	for i, r := range records {
		byPID := process != nil && process[1] == strconv.Itoa(r.StandIn.PID)
		byFile := process == nil && kind == specs.NetworkNamespace && r.VM != nil && bundle.SameFile(path, r.VM.NetworkNamespace)
		if byPID || byFile {
			return &records[i]
		}
	}
	return nil
}

// errForeignNamespace explains a namespace that the container's sandbox does not have.
func (p *Place) errForeignNamespace(kind specs.LinuxNamespaceType, path string) error {
	var reason string
	switch holder := holderIn(living(p.root), kind, path); {
	case holder != nil:
		reason = fmt.Sprintf("is in the VM of container %s, and only a container that shares its network runs there; add --network container:%[1]s", holder.ID)
	case isStandIn(path):
		reason = "belongs to a csbx container under another --root; run both containers with the same runtime"
	default:
		reason = "belongs to a container or process outside of this sandbox, and cannot be used in a VM; " +
			"run both containers on csbx, or connect them by a network"
	}
	return fmt.Errorf("the %s namespace %s %s", kind, path, reason)
}

func isStandIn(namespace string) bool {
	process := processNamespace.FindStringSubmatch(namespace)
	if process == nil {
		return false
	}
	line, _ := os.ReadFile("/proc/" + process[1] + "/cmdline") // One that is gone has no name.
	name, _, _ := bytes.Cut(line, []byte{0})
	return string(name) == monitor.ProgramName || string(name) == standin.ProgramName
}

// inheritance returns the annotations that put a sidecar under its owner's
// policies, where neither the operator nor the sidecar has chosen any.
func inheritance(owner *state.Record, own map[string]string, operator *settings.Settings) map[string]string {
	inherited := map[string]string{}
	if operator.Profile != "" {
		return inherited
	}
	if slices.Contains(profile.Names(), owner.Profile) {
		inherited[profile.Annotation] = owner.Profile
	}
	// An empty list of its own must not give way to this one.
	if _, has := own[plan.EgressAnnotation]; !has && owner.VM.Egress.Filtered && operator.AllowEgress == nil {
		inherited[plan.EgressAnnotation] = strings.Join(owner.VM.Egress.Allow, ",")
	}
	return inherited
}

// checkSidecar refuses a plan that would widen the owner's profile, or that has
// a policy which the owner's VM does not enforce.
func checkSidecar(wanted *plan.Plan, owner *state.Record) error {
	switch {
	case owner.Profile == "" && wanted.Profile != "":
		return fmt.Errorf("a sidecar can have the profile %s only if the container that it joins has a profile; run both with the same runtime", wanted.Profile)
	case !wanted.ProfileOrigin.Within(owner.VM.ProfileOrigin):
		return fmt.Errorf("container %s runs under the profile %s, which a sidecar with %s could widen; run both with the same runtime and profile",
			owner.ID, owner.Profile, cmp.Or(wanted.Profile, "none"))
	case wanted.Egress.Filtered && !egressWithin(owner.VM.Egress, wanted.Egress.Allow):
		return fmt.Errorf("egress rules hold for a whole VM, and container %s may reach more than this sidecar may; give that container the list", owner.ID)
	}
	return nil
}

func egressWithin(inner state.Egress, outer []string) bool {
	rules, err := egress.Parse(outer)
	if err == nil {
		_, err = rules.Narrow(inner.Allow)
	}
	return inner.Filtered && err == nil
}

// beside wraps the start of a sidecar's stand-in. Engines take its namespaces for
// the container's, and may hand them to one on runc, so none may be the host's.
func beside(owner *state.Record, start func(*exec.Cmd) error) func(*exec.Cmd) error {
	return func(cmd *exec.Cmd) error {
		network, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", owner.StandIn.PID))
		if err != nil {
			return protocol.ErrNotRunning
		}
		defer network.Close()
		if ended, err := owner.StandIn.Ended(0); ended || err != nil {
			return cmp.Or(err, protocol.ErrNotRunning) // The pid may be another's by now.
		}
		// spawn throws this thread away.
		if err := unix.Setns(int(network.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("join the network namespace of container %s: %w", owner.ID, err)
		}
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
		return start(cmd)
	}
}
