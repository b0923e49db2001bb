package fileserver

import (
	"os"
	"os/exec"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"
	"golang.org/x/sys/unix"
)

func xfs(t testing.TB) string {
	dir, image := folder(t), folder(t)+"/image"
	if _, err := exec.LookPath("mkfs.xfs"); err != nil {
		t.Skip("mkfs.xfs is not installed")
	}
	check(t, exec.Command("mkfs.xfs", "-q", "-d", "file,size=320m,name="+image).Run())
	if out, err := exec.Command("mount", "-o", "loop", image, dir).CombinedOutput(); err != nil {
		t.Skipf("cannot mount an XFS image: %s", out)
	}
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	return dir
}

func TestPosixSuite(t *testing.T) {
	for name, export := range map[string]func(testing.TB) Export{
		"folder":       func(t testing.TB) Export { return Export{Source: folder(t)} },
		"tmpfs":        func(t testing.TB) Export { return Export{Source: tmpfs(t)} },
		"xfs":          func(t testing.TB) Export { return Export{Source: xfs(t)} },
		"overlay root": func(t testing.TB) Export { return Export{Source: overlayOn(t, folder(t)), Root: true} },
	} {
		t.Run(name, func(t *testing.T) {
			e := export(t)
			guest := startSandbox(t, "").share(e)
			for name, run := range posixtest.All {
				t.Run(name, func(t *testing.T) {
					if name == "FcntlFlockLocksFile" {
						t.Skip("it expects a process to conflict with its own lock, and so fails on a local file system too")
					}
					check(t, os.Mkdir(guest+"/"+name, 0o755))
					run(t, guest+"/"+name)
				})
			}
		})
	}
}
