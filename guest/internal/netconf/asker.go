package netconf

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/csbx/csbx/pkg/protocol"
)

// findAsker returns the process that holds the sandbox's socket with a local
// port, or nothing if it has gone.
func (s *Stack) findAsker(tcp bool, port uint16) protocol.Asker {
	table := "/proc/thread-self/net/udp"
	if tcp {
		table = "/proc/thread-self/net/tcp"
	}
	var sockets []string
	_ = s.enter(func() error {
		for _, suffix := range []string{"", "6"} {
			content, _ := os.ReadFile(table + suffix)
			sockets = append(sockets, socketsAt(string(content), port)...)
		}
		return nil
	})
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		descriptors, _ := os.ReadDir(process + "/fd")
		for _, descriptor := range descriptors {
			if target, _ := os.Readlink(process + "/fd/" + descriptor.Name()); slices.Contains(sockets, target) {
				status, _ := os.ReadFile(process + "/status")
				return parseStatus(string(status))
			}
		}
	}
	return protocol.Asker{}
}

// socketsAt returns the sockets with a local port in a table such as
// /proc/net/udp, as a descriptor's link names them.
func socketsAt(table string, port uint16) []string {
	const localColumn, inodeColumn = 1, 9
	var sockets []string
	for line := range strings.Lines(table) {
		columns := strings.Fields(line)
		if len(columns) <= inodeColumn {
			continue
		}
		_, digits, _ := strings.Cut(columns[localColumn], ":")
		if local, err := strconv.ParseUint(digits, 16, 16); err == nil && uint16(local) == port {
			sockets = append(sockets, "socket:["+columns[inodeColumn]+"]")
		}
	}
	return sockets
}

// parseStatus reads /proc/PID/status.
func parseStatus(status string) protocol.Asker {
	var asker protocol.Asker
	for line := range strings.Lines(status) {
		switch key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":\t"); key {
		case "Name":
			asker.Command = value
		case "Tgid":
			asker.PID, _ = strconv.Atoi(value)
		}
	}
	return asker
}
