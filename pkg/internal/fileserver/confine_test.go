package fileserver

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Package helper tests the rest of the server's policy.
func TestConfinement(t *testing.T) {
	export := folder(t)
	d := startDouble(t, "", Export{Source: export})
	for _, thread := range must(filepath.Glob(d.proc("task/*")))(t) {
		equal(t, "the bounding set", statusField(t, thread+"/status", "CapBnd"), "00000000800000cb")
	}
	equal(t, "above the working directory", stat(t, d.proc("cwd/..")).Ino, stat(t, d.proc("cwd/.")).Ino)

	// Its folders are the export and its own descriptors, and nothing is above them.
	for _, path := range must(filepath.Glob(d.proc("fd/*")))(t) {
		var st unix.Stat_t
		if unix.Stat(path, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFDIR && st.Mode&unix.S_IFMT != unix.S_IFREG {
			continue
		}
		if target := must(os.Readlink(path))(t); strings.HasPrefix(target, "anon_inode:") || filepath.Base(target) == "mountinfo" {
			continue
		} else if st.Ino != stat(t, export).Ino && st.Ino != stat(t, d.proc("cwd/.")).Ino {
			t.Fatalf("it holds %s", target)
		}
		equal(t, "above "+path, stat(t, path+"/..").Ino, st.Ino)
	}
	for fd := range 3 {
		equal(t, "stdio is a pipe", strings.HasPrefix(must(os.Readlink(d.proc(fmt.Sprint("fd/", fd))))(t), "pipe:"), true)
	}
}
