package bundle

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// stNoSymfollow is the kernel's ST_NOSYMFOLLOW, which x/sys lacks.
const stNoSymfollow = 0x2000

// flagOptions set or clear a flag of a mount.
var flagOptions = []string{
	"ro", "rw", "suid", "nosuid", "dev", "nodev", "exec", "noexec", "symfollow", "nosymfollow",
	"atime", "noatime", "diratime", "nodiratime", "relatime", "norelatime", "strictatime", "nostrictatime",
}

func rootFlags(root Source) protocol.RootFlags {
	return protocol.RootFlags{
		NoSetuid: root.Flags&unix.ST_NOSUID != 0, NoExec: root.Flags&unix.ST_NOEXEC != 0, NoSymlinks: root.Flags&stNoSymfollow != 0,
	}
}

// inheritedOptions returns the restrictions that a bind takes over from its
// source. Under runc one that names a flag has only those that it names, and
// those that the kernel locks in a user namespace. Unlike there, a read-only
// source always stays so.
func (p *splitter) inheritedOptions(source Source, bind *specs.Mount) (options []string) {
	all := !hasOption(bind, flagOptions...)
	locked := slices.ContainsFunc(p.Guest.Linux.Namespaces, func(n specs.LinuxNamespace) bool { return n.Type == specs.UserNamespace })
	for _, flag := range []struct {
		bit    int64
		option string
		kept   bool
	}{
		{unix.ST_RDONLY, "ro", true},
		{unix.ST_NOSUID, "nosuid", all || locked},
		{unix.ST_NODEV, "nodev", all || locked},
		{unix.ST_NOEXEC, "noexec", all || locked},
		{stNoSymfollow, "nosymfollow", all},
	} {
		if flag.kept && source.Flags&flag.bit != 0 {
			options = append(options, flag.option)
		}
	}
	return options
}
