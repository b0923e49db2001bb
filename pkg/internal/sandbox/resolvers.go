package sandbox

import (
	"bufio"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const resolvConf = "/etc/resolv.conf"

// resolvers returns the name servers that the container will ask. The file may
// be the image's, so it is looked up inside the root, and only if it is plain.
func resolvers(root, mounted string) []netip.Addr {
	path := resolvConf
	if mounted != "" {
		root, path = "/", mounted
	}
	dir, err := os.OpenFile(root, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer dir.Close()
	fd, err := unix.Openat2(int(dir.Fd()), path, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS,
	})
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil
	}
	file, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", fd))
	if err != nil {
		return nil
	}
	defer file.Close()
	return parseResolvers(file)
}

func parseResolvers(conf io.Reader) (resolvers []netip.Addr) {
	const maxSize, maxResolvers = 64 << 10, 8
	for lines := bufio.NewScanner(io.LimitReader(conf, maxSize)); lines.Scan() && len(resolvers) < maxResolvers; {
		if fields := strings.Fields(lines.Text()); len(fields) >= 2 && fields[0] == "nameserver" {
			if address, err := netip.ParseAddr(fields[1]); err == nil {
				resolvers = append(resolvers, address)
			}
		}
	}
	return resolvers
}
