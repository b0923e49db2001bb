package container

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/hostproc"
)

const (
	// bootFile in the root names the host's boot. No container can have that id.
	bootFile = "@boot"
	// maxConsoles bounds the console logs that --debug keeps.
	maxConsoles = 32
)

// collectAfterReboot removes, once for each boot of the host, the containers
// of earlier boots. It matters where the root is not on a tmpfs.
func (r *Runtime) collectAfterReboot() {
	marker := filepath.Join(r.options.Root, bootFile)
	if seen, err := os.ReadFile(marker); err == nil && string(seen) == hostproc.BootID() {
		return
	}
	states, err := r.List()
	for _, state := range states {
		c, loadErr := r.Load(state.ID)
		if loadErr != nil {
			continue
		}
		if c.record.Creator.Boot != hostproc.BootID() {
			// Its cgroup went with that boot, and the name may be another's now.
			err = errors.Join(err, os.RemoveAll(c.dir.Name()))
			err = errors.Join(err, runHooks("poststop", c.record.Hooks.Poststop, c.ociState(specs.StateStopped)))
		}
		c.Close()
	}
	if err := errors.Join(err, os.WriteFile(marker, []byte(hostproc.BootID()), 0o600)); err != nil {
		logrus.Debugf("remove the containers of an earlier boot: %v", err)
	}
}

// prepareScratchDir removes the disks that a crash of the host left there.
func prepareScratchDir(dir string) error {
	entries, _ := os.ReadDir(dir) // A missing folder is made below.
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), hostproc.BootID()) {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // Another run may be first.
		}
	}
	return os.MkdirAll(dir, 0o700)
}

// prepareConsoleDir makes room for one more console log.
func prepareConsoleDir(dir string) error {
	entries, _ := os.ReadDir(dir) // A missing folder is made below.
	var logs []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			logs = append(logs, info)
		}
	}
	slices.SortFunc(logs, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for _, log := range logs[min(len(logs), maxConsoles-1):] {
		_ = os.Remove(filepath.Join(dir, log.Name())) // Another run may be first.
	}
	return os.MkdirAll(dir, 0o700)
}
