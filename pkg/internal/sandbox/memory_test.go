package sandbox

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestAPodsGuestStaysUnderTheKubeletsCap(t *testing.T) {
	const mib = 1 << 20
	for name, c := range map[string]struct {
		controller, file, cap string
		limit, least, most    int64
	}{
		"its own limit":          {"", "memory.max", "603979776", 256, 256, 0},
		"an ephemeral container": {"", "memory.max", "603979776", 0, 0, 266},
		"on cgroup v1":           {"memory", "memory.limit_in_bytes", "603979776", 0, 0, 266},
		"limits beyond the pod":  {"", "memory.max", "603979776", 512, 266, 0},
		"no overhead":            {"", "memory.max", "268435456", 256, 256, 0},
		"resized":                {"", "memory.max", "872415232", 512, 512, 0},
		"no cap":                 {"", "memory.max", "max", 0, 0, 9000},
		"no cap on cgroup v1":    {"memory", "memory.limit_in_bytes", "9223372036854771712", 0, 0, 9000},
	} {
		parent := t.TempDir()
		check(t, os.WriteFile(filepath.Join(parent, c.file), []byte(c.cap+"\n"), 0o600))
		pod := &state.Sandbox{
			Pod: true, Resources: limitOf(256 * mib), OverheadMiB: 32, Size: state.Size{UnlimitedMiB: 9000},
			Cgroup: state.Cgroup{Dirs: map[string]string{c.controller: filepath.Join(parent, "pod")}},
		}
		first := add(t, state.Root(t.TempDir()), state.Container{ID: "pod", User: 70, StandIn: identify(t, os.Getpid())}, pod)
		check(t, first.with(func(s *Sandbox) error {
			if got := s.wantedMemory("new", []int64{c.limit * mib}); got != (protocol.Memory{Least: c.least * mib, Most: c.most * mib}) {
				t.Errorf("%s: least %d, most %d", name, got.Least/mib, got.Most/mib)
			}
			return nil
		}))
	}
}
