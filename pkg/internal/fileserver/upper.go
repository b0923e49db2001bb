package fileserver

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// The kernel writes a byte of an option in octal, over overlayfs's own escapes.
var octalEscape, overlayEscape = regexp.MustCompile(`\\[0-3][0-7]{2}`), regexp.MustCompile(`\\(.)`)

// upperDirOf returns the directory to which an overlay writes, or nothing for another mount.
func upperDirOf(m *mountinfo.Info) string {
	for option := range strings.SplitSeq(m.VFSOptions, ",") {
		dir, ok := strings.CutPrefix(option, "upperdir=")
		if !ok || m.FSType != "overlay" {
			continue
		}
		dir = octalEscape.ReplaceAllStringFunc(dir, func(escape string) string {
			b, _ := strconv.ParseUint(escape[1:], 8, 8)
			return string([]byte{byte(b)})
		})
		if dir = overlayEscape.ReplaceAllString(dir, "$1"); filepath.IsAbs(dir) {
			return dir
		}
		// Where an image has many layers, Docker and Podman mount ID/diff on ID/merged from above both.
		return filepath.Join(m.Mountpoint, "../..", dir)
	}
	return ""
}

// cloneUpper returns a read-only mount of what has been written to the part, or -1 if that is not kept apart.
func (p *part) cloneUpper() (int, error) {
	if p.upper == "" {
		return -1, nil
	}
	tree, err := unix.OpenTree(unix.AT_FDCWD, filepath.Join(p.upper, p.origin.Path), cloneFlags)
	if errors.Is(err, unix.ENOENT) && p.origin.Path != "/" {
		return -1, nil // The directory is still in a lower layer.
	}
	if err == nil {
		if err = restrict(tree, true); err == nil {
			return tree, nil
		}
		closeAll(tree)
	}
	return -1, fmt.Errorf("measure its upper directory %s: %w; with disk.root = \"discard\" in the profile, it is not written to", p.upper, err)
}
