// Package launcher puts a container's processes behind the launcher, the program
// in guest/launcher that binds each to the container's profile. It also defines what
// the agent and that program say to each other, as agent.h does there.
package launcher

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/sanitizer"
	"github.com/csbx/csbx/pkg/protocol"
)

// Path is the launcher in the guest's own root.
const Path = "/bin/launcher"

// Prepare fills the empty directory dir with links to the launcher at program and
// with its policies, and mounts it at /.csbx in spec. spec.Root.Path must be the
// container's overlay, already mounted.
func Prepare(program, dir string, c *protocol.Confinement, spec *specs.Spec) error {
	if err := errors.Join(fill(program, dir, c), clearMountPoint(spec.Root.Path)); err != nil {
		return fmt.Errorf("prepare %s: %w", protocol.ConfinementDir, err)
	}
	// Last, so that nothing of the bundle's covers it.
	spec.Mounts = append(spec.Mounts, specs.Mount{
		Destination: protocol.ConfinementDir,
		Type:        "bind",
		Source:      dir,
		Options:     []string{"bind", "ro", "nosuid", "nodev", "exec"},
	})
	return nil
}

func fill(program, dir string, c *protocol.Confinement) error {
	in := func(name string) string { return filepath.Join(dir, filepath.Base(name)) }
	// A program that its user cannot read is not dumpable from its first
	// instruction. That does for other users what the shield does for root.
	errs := []error{os.Chmod(dir, 0o755), os.Chmod(program, 0o111), sanitizer.WriteDefaults(dir)}
	for name, p := range map[string]protocol.Policy{Init: c.Init, Exec: c.Workload, Run: c.StepDown, Sanitize: *cmp.Or(c.Sanitize, &c.StepDown)} {
		data, err := encode(p)
		if err != nil {
			return err
		}
		if errs = append(errs, writeFile(in(name+Suffix), data, 0o444)); name != Sanitize {
			errs = append(errs, os.Link(program, in(name)))
		}
	}
	return errors.Join(errs...)
}

// writeFile is os.WriteFile whatever the umask.
func writeFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.WriteFile(path, data, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

func encode(p protocol.Policy) ([]byte, error) {
	header := policyHeader{Length: uint64(len(p.Filter) / unix.SizeofSockFilter), MayTrace: p.MayTrace, MayFork: p.MayFork}
	if header.Length == 0 || header.Length > unix.BPF_MAXINSNS {
		return nil, fmt.Errorf("a filter of %d instructions cannot be loaded", header.Length)
	}
	for i := range header.Rlimits {
		header.Rlimits[i] = unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}
	}
	for _, limit := range p.Rlimits {
		if int(limit.Resource) >= len(header.Rlimits) {
			return nil, fmt.Errorf("unknown rlimit %d", limit.Resource)
		}
		header.Rlimits[limit.Resource] = unix.Rlimit{Cur: limit.Soft, Max: limit.Hard}
	}
	data, err := binary.Append(nil, binary.NativeEndian, header)
	return append(data, p.Filter...), err
}

// clearMountPoint removes a /.csbx of the image's that is not a folder. A
// mount point cannot be renamed or removed, but a symlink to one can: the
// workload would then choose the launcher for every later exec.
func clearMountPoint(root string) error {
	path := filepath.Join(root, protocol.ConfinementDir)
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil || info.IsDir():
		return err
	}
	return os.Remove(path)
}

// Wrap makes a process start through the launcher: as the container's init if
// it is the first, and otherwise in place. Call it before the process is
// converted for libcontainer.
func Wrap(p *specs.Process, first bool) {
	protocol.ConfineProcess(p)
	name := Exec
	if first {
		name = Init
	}
	p.Args = append([]string{name}, p.Args...)

	// An exec with no capabilities of its own gets those of the first process.
	switch caps := p.Capabilities; {
	case p.User.UID != 0:
		// They would not outlive the execve, but would let it read the launcher.
		p.Capabilities = &specs.LinuxCapabilities{}
	case caps != nil:
		caps.Bounding = append(caps.Bounding, ShieldName)
		caps.Permitted = append(caps.Permitted, ShieldName)
	}
}
