package share

import (
	"bufio"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// watches has, by inode number, the events that someone waits for.
type watches map[uint64]uint32

// findWatches returns the inotify watches on a device. The kernel tells FUSE
// nothing of them, and lists them only for each descriptor.
func findWatches(major, minor uint32) watches {
	const minorBits = 20 // within the kernel
	found, link := watches{}, make([]byte, 32)
	for _, pid := range namesIn("/proc") {
		if pid[0] < '1' || pid[0] > '9' {
			continue
		}
		for _, fd := range namesIn("/proc/" + pid + "/fd") {
			if n, err := unix.Readlink("/proc/"+pid+"/fd/"+fd, link); err != nil || string(link[:n]) != "anon_inode:inotify" {
				continue
			}
			if info, err := os.Open("/proc/" + pid + "/fdinfo/" + fd); err == nil {
				found.read(info, uint64(major)<<minorBits|uint64(minor))
				_ = info.Close()
			}
		}
	}
	return found
}

// namesIn returns what it can, since processes come and go.
func namesIn(path string) []string {
	dir, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(0)
	return names
}

func (w watches) read(fdinfo io.Reader, device uint64) {
	for lines := bufio.NewScanner(fdinfo); lines.Scan(); {
		line := lines.Text()
		field := func(key string) uint64 {
			_, rest, _ := strings.Cut(line, key)
			text, _, _ := strings.Cut(rest, " ")
			value, _ := strconv.ParseUint(text, 16, 64) // The kernel wrote it.
			return value
		}
		if strings.HasPrefix(line, "inotify ") && field(" sdev:") == device {
			w[field(" ino:")] |= uint32(field(" mask:"))
		}
	}
}
