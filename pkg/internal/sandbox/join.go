package sandbox

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/plan"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

var processNamespace = regexp.MustCompile(`^/proc/(\d+)/(?:task/\d+/)?ns/\w+$`)

// recordOf returns the record of a container's sandbox.
func recordOf(root state.Root, id string) (*state.Sandbox, error) {
	entry, err := root.Load(id)
	if err != nil {
		return nil, err
	}
	defer entry.Close()
	s, err := MemberOf(entry, nil).open()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	return &s.Sandbox, nil
}

// findStarted returns the sandbox that was started for a container. Until that
// container's own start it has no network. If it is paused, the VM still runs.
func findStarted(root state.Root, id string) (*state.Sandbox, error) {
	first, err := root.Load(id)
	if err != nil {
		return nil, fmt.Errorf("find the sandbox of container %s: %w", id, err)
	}
	defer first.Close()
	notStarted := []specs.ContainerState{specs.StateCreating, specs.StateCreated, specs.StateStopped}
	if first.Joined != "" || slices.Contains(notStarted, first.CurrentStatus()) {
		return nil, fmt.Errorf("container %s is not the running sandbox of a pod or a sidecar; start it first", id)
	}
	return recordOf(root, id)
}

// findByNetwork returns the sandbox whose network namespace a spec joins, or nil.
func findByNetwork(root state.Root, spec *specs.Spec) (*state.Sandbox, error) {
	for _, namespace := range spec.Linux.Namespaces {
		if namespace.Type != specs.NetworkNamespace || namespace.Path == "" {
			continue
		}
		if holder := holderOf(root, namespace.Type, namespace.Path); holder != nil {
			return findStarted(root, holder.SandboxID())
		}
	}
	return nil, nil
}

// pidOf returns the process by which a path names a namespace, or zero.
func pidOf(path string) (pid int) {
	if match := processNamespace.FindStringSubmatch(path); match != nil {
		pid, _ = strconv.Atoi(match[1]) // One that is too large is no process's.
	}
	return pid
}

// isNamespaceOf tells whether a path stands for a namespace of the first container.
// Engines name one by the stand-in's pid, or by the file that they pinned it to.
func isNamespaceOf(s *state.Sandbox, kind specs.LinuxNamespaceType, path string) bool {
	if pid := pidOf(path); pid != 0 {
		return pid == s.Monitor.PID
	}
	return kind == specs.NetworkNamespace && bundle.SameFile(path, s.NetworkNamespace)
}

// holderOf returns the container that a namespace's path stands for, or nil.
func holderOf(root state.Root, kind specs.LinuxNamespaceType, path string) *state.Container {
	pid := pidOf(path)
	for _, c := range root.Living() {
		if pid != 0 && pid == c.StandIn.PID {
			return &c
		}
		if pid == 0 && c.Joined == "" {
			if s, err := recordOf(root, c.ID); err == nil && isNamespaceOf(s, kind, path) {
				return &c
			}
		}
	}
	return nil
}

// admit is for a VM whose size, scratch disk and egress rules are settled.
func (p *Placement) admit(check func(*plan.Plan, *state.Sandbox) error) error {
	wanted, s := p.Plan, p.sandbox
	if err := check(wanted, s); err != nil {
		return err
	}
	if wanted.Egress.Filtered && !s.Egress.Accept.Within(wanted.Egress.Accept) {
		return fmt.Errorf("network.accept holds for a whole VM, and this one accepts %s; run both with the same profile", s.Egress.Accept)
	}
	if err := bundle.Size(s.Size).Check(specs.LinuxResources{Memory: wanted.Resources.Memory}); err != nil {
		return err
	}
	p.joins = map[specs.LinuxNamespaceType]protocol.ContainerID{}
	for kind, path := range wanted.Namespaces {
		if isNamespaceOf(s, kind, path) {
			p.joins[kind] = protocol.ContainerID(s.ID)
		} else if other := holderOf(p.root, kind, path); other != nil && s.Has(other) {
			p.joins[kind] = protocol.ContainerID(other.ID) // As a debug container does.
		} else {
			return p.errForeignNamespace(kind, path)
		}
	}
	if p.joins[specs.NetworkNamespace] == "" {
		return fmt.Errorf("a container of a pod must join the pod's network namespace; name /proc/%d/ns/net", s.Monitor.PID)
	}
	return nil
}

func checkPodMember(wanted *plan.Plan, pod *state.Sandbox) error {
	switch {
	case wanted.Disk != nil && pod.DiskPath == "":
		return errors.New("a container of a pod can have a profile only if the pod has one; put the annotation on the pod")
	case wanted.Profile == "" && pod.Profile != "":
		return fmt.Errorf("the pod runs under the profile %s, and this container has none; use the pod's runtime", pod.Profile)
	case wanted.Egress.Filtered && !pod.HasList(wanted.Egress.Allow):
		return errors.New("egress rules hold for a whole pod, and this container's differ from the pod's; put the annotation on the pod")
	}
	return nil
}

// errForeignNamespace explains a namespace that the container's sandbox does not have.
func (p *Placement) errForeignNamespace(kind specs.LinuxNamespaceType, path string) error {
	var reason string
	switch holder := holderOf(p.root, kind, path); {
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
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pidOf(namespace))) // One that is gone has no name.
	name, _, _ := bytes.Cut(line, []byte{0})
	return string(name) == helper.Monitor.Name || string(name) == helper.StandIn.Name
}

// inheritance returns the annotations that put a sidecar under its owner's
// policies, where neither the operator nor the sidecar has chosen any.
func inheritance(owner *state.Sandbox, own map[string]string, operator *settings.Settings) map[string]string {
	inherited := map[string]string{}
	if operator.Profile != "" {
		return inherited
	}
	if slices.Contains(profile.Names(), owner.Profile) {
		inherited[profile.Annotation] = owner.Profile
	}
	// An empty list of its own must not give way to this one.
	if _, has := own[plan.EgressAnnotation]; !has && owner.Egress.Filtered && operator.AllowEgress == nil {
		inherited[plan.EgressAnnotation] = strings.Join(owner.Egress.Allow, ",")
	}
	return inherited
}

// checkSidecar refuses a plan that would widen the owner's profile, or that has
// a policy which the owner's VM does not enforce.
func checkSidecar(wanted *plan.Plan, owner *state.Sandbox) error {
	switch {
	case owner.Profile == "" && wanted.Profile != "":
		return fmt.Errorf("a sidecar can have the profile %s only if the container that it joins has a profile; run both with the same runtime", wanted.Profile)
	case !wanted.ProfileOrigin.Within(owner.ProfileOrigin):
		return fmt.Errorf("container %s runs under the profile %s, which a sidecar with %s could widen; run both with the same runtime and profile",
			owner.ID, owner.Profile, cmp.Or(wanted.Profile, "none"))
	case wanted.Egress.Filtered && !egressWithin(owner.Egress, wanted.Egress.Allow):
		return fmt.Errorf("egress rules hold for a whole VM, and container %s may reach more than this sidecar may; give that container the list", owner.ID)
	}
	return nil
}

func egressWithin(inner egress.Config, outer []string) bool {
	rules, err := egress.Parse(outer)
	if err == nil {
		_, err = rules.Narrow(inner.Allow)
	}
	return inner.Filtered && err == nil
}
