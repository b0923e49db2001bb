package bundle

import (
	"maps"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestWhatABindInherits(t *testing.T) {
	source := Source{Flags: unix.ST_RDONLY | unix.ST_NOSUID | unix.ST_NODEV | unix.ST_NOEXEC | stNoSymfollow}
	for _, c := range []struct {
		options   string
		namespace specs.LinuxNamespaceType
		want      string
	}{
		{"rbind rprivate", specs.PIDNamespace, "ro nosuid nodev noexec nosymfollow"},
		{"rbind nosuid", specs.PIDNamespace, "ro"},
		{"rbind nosuid", specs.UserNamespace, "ro nosuid nodev noexec"},
	} {
		p := splitter{Split: &Split{Guest: &specs.Spec{Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: c.namespace}}}}}}
		if got := strings.Join(p.inheritedOptions(source, &specs.Mount{Options: strings.Fields(c.options)}), " "); got != c.want {
			t.Errorf("%q with a %s namespace inherits %q, want %q", c.options, c.namespace, got, c.want)
		}
	}
}

func TestTheRootKeepsItsMountsRestrictions(t *testing.T) {
	p := mustPlan(t, func(s *specs.Spec) { s.Root.Path = "/host/strict" })
	if want := (protocol.RootFlags{NoExec: true}); p.RootFlags != want {
		t.Errorf("got %+v, want %+v", p.RootFlags, want)
	}
}

func TestBindsOfTheContainersOwnMounts(t *testing.T) {
	p := mustPlan(t, func(s *specs.Spec) {
		s.Mounts = []specs.Mount{
			{Source: "/host/dir", Destination: "/bundle/rootfs/a/b", Options: []string{"bind"}},
			{Source: "rootfs/a/b/c", Destination: "/below", Options: []string{"bind"}},
			{Source: "/bundle/rootfs/a", Destination: "/above", Options: []string{"rbind"}},
			// This one shows no mount, so the host has its source.
			{Source: "rootfs", Destination: "/bundle/rootfs2", Options: []string{"bind"}},
		}
	})
	if want := map[int]string{1: "/a/b/c", 2: "/a"}; !maps.Equal(p.Rebinds, want) || len(p.Shares) != 2 {
		t.Errorf("got the rebinds %v and the shares %v, want the rebinds %v", p.Rebinds, p.Shares, want)
	}
	if first, last := p.Guest.Mounts[0].Destination, p.Guest.Mounts[3].Destination; first != "/a/b" || last != "/bundle/rootfs2" {
		t.Errorf("got the destinations %q and %q", first, last)
	}
}
