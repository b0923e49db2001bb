package bundle

import (
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
)

func TestTheHostsIPCBecomesPrivate(t *testing.T) {
	binds := func(s *specs.Spec) {
		s.Mounts = []specs.Mount{
			{Type: "bind", Source: "/dev/shm", Destination: "/dev/shm"}, {Type: "bind", Source: "/dev/mqueue", Destination: "/dev/mqueue"},
		}
	}
	for path, joined := range map[string]string{"": "", "/host/netns": "", "/proc/7/ns/ipc": "/proc/7/ns/ipc"} {
		p := mustPlan(t, namespace(specs.IPCNamespace, path), binds)
		if len(p.Shares) > 0 || p.SharedMemory[0].Size < 1<<30 || p.Guest.Mounts[1].Type != "mqueue" {
			t.Errorf("%q: shares %v, shared memory %v, mounts %v", path, p.Shares, p.SharedMemory, p.Guest.Mounts)
		}
		if !slices.Contains(p.Guest.Linux.Namespaces, specs.LinuxNamespace{Type: specs.IPCNamespace}) || p.Namespaces[specs.IPCNamespace] != joined {
			t.Errorf("%q: namespaces %v, joined %v", path, p.Guest.Linux.Namespaces, p.Namespaces)
		}
		if notes := strings.Join(p.Notes, "\n"); !strings.Contains(notes, "/dev/shm") || strings.Contains(notes, "--ipc host") != (joined == "") {
			t.Errorf("%q: notes %q", path, notes)
		}
	}
	if p := mustPlan(t, bind("/dev/shm", "/dev/shm")); len(p.Shares) != 1 {
		t.Errorf("a volume beside a private namespace is not shared: %v", p.SharedMemory)
	}
}
