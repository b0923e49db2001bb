package plan

import (
	"slices"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

func privileged(in *Input) {
	in.Spec.Linux.Resources.Devices = []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}
	capable("CAP_SYS_ADMIN", "CAP_SYS_MODULE")(in)
}

func capable(names ...string) func(*Input) {
	return func(in *Input) { in.Spec.Process.Capabilities.Bounding = names }
}

func underProfile(in *Input) { in.Settings.Profile = profile.Build }

// withBind plans a container whose first mount is the bind.
func withBind(t *testing.T, source, destination, access string, changes ...func(*Input)) *Plan {
	t.Helper()
	in := input(settings.Settings{})
	in.Spec.Mounts = []specs.Mount{{Type: "bind", Source: source, Destination: destination, Options: []string{"rbind", access}}}
	for _, change := range changes {
		change(&in)
	}
	return mustPlan(t, in)
}

func TestWhichVolumesGetAFileSystem(t *testing.T) {
	const docker = "/var/lib/docker"
	listed := func(in *Input) { in.Settings.DiskPaths = []string{"/store/"} }
	for name, c := range map[string]struct {
		plan *Plan
		want bool
	}{
		"privileged":         {withBind(t, "/v", docker, "rw", privileged), true},
		"able to mount":      {withBind(t, "/v", docker+"/", "rw", capable("CAP_SYS_ADMIN")), true},
		"listed":             {withBind(t, "/v", "/store", "rw", privileged, listed), true},
		"no longer listed":   {withBind(t, "/v", docker, "rw", privileged, listed), false},
		"unprivileged":       {withBind(t, "/v", docker, "rw"), false},
		"read-only":          {withBind(t, "/v", docker, "ro", privileged), false},
		"another path":       {withBind(t, docker, "/v", "rw", privileged), false},
		"under a profile":    {withBind(t, "/v", docker, "rw", privileged, underProfile), false},
		"the guest's kernel": {withBind(t, "/lib/modules", docker, "rw", privileged), false},
	} {
		if got := len(c.plan.Volumes) > 0; got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestABindOfTheHostsCgroupsIsTheContainersOwn(t *testing.T) {
	const tree = "/sys/fs/cgroup"
	for name, c := range map[string]struct {
		plan   *Plan
		access string
	}{
		"writable":        {withBind(t, tree+"/", tree, "rw"), "rw"},
		"read-only":       {withBind(t, tree, "/host/cgroup", "ro", privileged), "ro"},
		"under a profile": {withBind(t, tree, tree, "rw", privileged, underProfile), "ro"},
	} {
		mount := c.plan.Guest.Mounts[0]
		if len(c.plan.Shares) > 0 || mount.Type != "cgroup" || mount.Options[len(mount.Options)-1] != c.access || slices.Contains(mount.Options, "rbind") {
			t.Errorf("%s: got %+v, and the shares %v", name, mount, c.plan.Shares)
		}
	}
}

func TestOnlyWhoCanUseThemGetsTheGuestsModulesAndDevices(t *testing.T) {
	hasLoop := func(p *Plan) bool {
		return slices.ContainsFunc(p.Guest.Linux.Devices, func(d specs.LinuxDevice) bool { return d.Path == "/dev/loop0" })
	}
	for _, change := range []func(*Input){func(*Input) {}, func(in *Input) { privileged(in); underProfile(in) }} {
		for _, source := range []string{"/lib/modules", "/dev"} {
			if p := withBind(t, source, source, "rw", change); p.Shares[0].Source != source || hasLoop(p) {
				t.Errorf("%s under %q: got %+v", source, p.Profile, p.Split)
			}
		}
	}
	p := withBind(t, "/usr/lib/modules", "/lib/modules", "ro", capable("CAP_SYS_MODULE"))
	if len(p.Shares) > 0 || p.Guest.Mounts[0].Source != guestboot.ModulesDir || hasLoop(p) {
		t.Errorf("with CAP_SYS_MODULE: got %+v", p.Split)
	}
	p = withBind(t, "/dev", "/dev", "rw", privileged)
	var types []string
	for _, mount := range p.Guest.Mounts {
		types = append(types, mount.Type)
	}
	if len(p.Shares) > 0 || !hasLoop(p) || !slices.Equal(types, []string{"devtmpfs", "devpts", "tmpfs"}) {
		t.Errorf("privileged: got %+v", p.Guest.Mounts)
	}
}
