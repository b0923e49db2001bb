package daemon

import (
	"fmt"
	"testing"
)

// LinkLibraries lets the programs of a folder of the cache's engines/ find the
// libraries that were unpacked with them.
func (h *Host) LinkLibraries(t testing.TB, suite string) {
	t.Helper()
	// LD_LIBRARY_PATH would not reach the podman that conmon runs to clean up.
	h.Must(t, "sh", "-c", `ls -d "$0"/lib/*-linux-gnu "$0"/usr/lib/*-linux-gnu >/etc/ld.so.conf.d/zz-engines.conf; ldconfig -X`,
		Cached(t, "engines/"+suite))
}

// ConfigurePodman sets up the Podman of a folder of the cache's engines/. The
// lines of more go at the end of its [engine] table.
func (h *Host) ConfigurePodman(t testing.TB, suite, more string) {
	t.Helper()
	h.WriteFile(t, "/etc/containers/policy.json", `{"default": [{"type": "insecureAcceptAnything"}]}`)
	h.WriteFile(t, "/etc/containers/storage.conf", `[storage]
driver = "overlay"
runroot = "/run/containers/storage"
graphroot = "/var/lib/containers/storage"
`)
	// Podman's own limits are above what a machine without CAP_SYS_RESOURCE can set.
	h.WriteFile(t, "/etc/containers/containers.conf", fmt.Sprintf(`[containers]
default_ulimits = ["nofile=1024:4096", "nproc=4096:4096"]
init_path = "%[1]s/usr/bin/catatonit"
log_driver = "k8s-file"
[network]
network_backend = "netavark"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
conmon_path = ["%[1]s/usr/bin/conmon"]
helper_binaries_dir = ["%[1]s/usr/lib/podman"]
%[2]s`, Cached(t, "engines/"+suite), more))
}
