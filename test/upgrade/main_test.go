// Package upgrade starts containers with the last release, installs today's
// build over it, and goes on with that.
package upgrade

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

// installation is a folder of csbx's programs. An upgrade replaces them in
// place, so a running sandbox finds new files at the paths that it came from.
type installation string

func installRelease(t *testing.T) installation {
	t.Helper()
	i := installation(t.TempDir())
	i.copyFrom(t, fixture.Released(t, "bin"))
	return i
}

func (i installation) upgrade(t *testing.T) {
	t.Helper()
	i.copyFrom(t, filepath.Dir(fixture.Runtime(t)))
}

func (i installation) copyFrom(t *testing.T, bin string) {
	t.Helper()
	const script = `cp -a --remove-destination "$1"/* "$2" && rm -f "$2"/guest/vmlinux-minimal`
	fixture.OnHost(t, "sh", "-c", script, "sh", bin, string(i))
}

func (i installation) runtime() string {
	return filepath.Join(string(i), "csbx-runtime")
}

// expectAllOf requires of today's JSON all that an earlier release printed. It may
// have more fields, and other words in its sentences.
func expectAllOf(t *testing.T, what, old, now string) {
	t.Helper()
	expectWithin(t, what, fixture.Decode[any](t, old), fixture.Decode[any](t, now))
}

func expectWithin(t *testing.T, path string, old, now any) {
	t.Helper()
	switch old := old.(type) {
	case map[string]any:
		fields, _ := now.(map[string]any)
		for key, value := range old {
			if sentence, _ := fields[key].(string); sentence == "" || key != "verdict" && key != "remedy" {
				expectWithin(t, path+"."+key, value, fields[key])
			}
		}
	case []any:
		items, _ := now.([]any)
		fixture.Expect(t, "the length of "+path, len(items), len(old))
		for i := range min(len(items), len(old)) {
			expectWithin(t, fmt.Sprintf("%s[%d]", path, i), old[i], items[i])
		}
	default:
		fixture.Expect(t, path, now, old)
	}
}
