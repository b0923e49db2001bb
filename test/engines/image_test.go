package engines

import (
	_ "embed"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
)

const (
	// busybox also has testdata/probe.c, as "probe".
	busybox = "docker.io/library/csbx-test-busybox:latest"
	gcc     = "docker.io/library/csbx-test-gcc:latest"
)

//go:embed testdata/probe.c
var probeSource string

func saveBusybox(t *testing.T, programs ...string) string {
	t.Helper()
	return daemon.Image{Name: busybox, Root: "busybox", Programs: programs, Cmd: []string{"sh"}}.Save(t)
}

// saveGCC leaves out what compiling C does not need, since every engine hashes
// and unpacks the image.
func saveGCC(t *testing.T) string {
	t.Helper()
	return daemon.Image{Name: gcc, Root: "gcc-bookworm", Cmd: []string{"sh"}, Exclude: []string{
		"./usr/share", "./var/lib", "./var/cache", "perl*", "gconv", "lto1", "*lto-dump*", "*.gold", "*dwp", "lib?san*", "libhwasan*", "libubsan*",
	}}.Save(t)
}
