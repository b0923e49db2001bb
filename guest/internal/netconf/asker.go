package netconf

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

// findAsker returns the process that holds the sandbox's socket with a local
// port, or nothing if it has gone.
func (s *Stack) findAsker(tcp bool, port uint16) protocol.Asker {
	var sockets []string
	for _, socket := range s.sockets(tcp) {
		if socket.Local.Port() == port {
			sockets = append(sockets, "socket:["+socket.inode+"]")
		}
	}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		descriptors, _ := os.ReadDir(process + "/fd")
		for _, descriptor := range descriptors {
			if target, _ := os.Readlink(process + "/fd/" + descriptor.Name()); slices.Contains(sockets, target) {
				pid, _ := strconv.Atoi(filepath.Base(process))
				return protocol.Asker{PID: pid, Command: proc.Command(pid)}
			}
		}
	}
	return protocol.Asker{}
}
