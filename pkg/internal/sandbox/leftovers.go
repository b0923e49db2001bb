package sandbox

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/hostproc"
)

// maxConsoles bounds the console logs that --debug keeps.
const maxConsoles = 32

// prepareScratchDir removes the disks and spools that a crash of the host left there.
func prepareScratchDir(dir string) error {
	entries, _ := os.ReadDir(dir) // A missing directory is made below.
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), hostproc.BootID()) {
			_ = os.RemoveAll(filepath.Join(dir, entry.Name())) // Another run may be first.
		}
	}
	return os.MkdirAll(dir, 0o700)
}

// prepareConsoleDir makes room for one more console log.
func prepareConsoleDir(dir string) error {
	entries, _ := os.ReadDir(dir) // A missing directory is made below.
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
