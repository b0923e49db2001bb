package checkpoint

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func shell(t *testing.T, dir, script string) {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
}

func TestAnotherRootMustHaveWhatWasWritten(t *testing.T) {
	// The mounts end with this thread.
	runtime.LockOSThread()
	check(t, unix.Unshare(unix.CLONE_NEWNS), unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	top := t.TempDir()
	check(t, unix.Mount("roots", top, "tmpfs", 0, ""))
	defer func() { check(t, unix.Unmount(top, unix.MNT_DETACH)) }()
	shell(t, top, "mkdir -p image/etc image/lib; cd image; echo old | tee etc/conf lib/a >gone; find . -exec touch -d 2020-01-01 {} +")
	newRootOf := func(image string, overlay bool) string {
		dir, err := os.MkdirTemp(top, "")
		if check(t, err); !overlay {
			shell(t, dir, "cp -a "+image+" root")
			return dir + "/root"
		}
		shell(t, dir, "mkdir root upper work")
		check(t, unix.Mount("overlay", dir+"/root", "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", image, dir)))
		return dir + "/root"
	}
	newRoot := func(overlay bool) string { return newRootOf(top+"/image", overlay) }
	for _, c := range []struct {
		script, lacks string
		overlay       bool
	}{
		{"mkdir -p build/deep; touch build/deep/$(printf 'a\\377')", `"/build/deep/a\xff"`, true},
		{"echo new >etc/conf", `"/etc/conf"`, true},
		{"echo new >etc/conf; touch -d 2001-01-01 etc/conf", `"/etc/conf"`, true},
		{"rm gone", `"/gone"`, true},
		{"rm -r lib; mkdir lib", `"/lib"`, true},
		{"ln -s /nowhere link", `"/link"`, true},
		{"mkdir -p mnt/point; touch lib/temporary; rm lib/temporary; mkfifo pipe", "", true},
		{"echo new >etc/conf", `"/etc/conf"`, false},
		{"true", "", false},
	} {
		root, image := newRoot(c.overlay), new(Image)
		var list bytes.Buffer
		// The kernel stamps files by a coarser clock.
		var now unix.Timespec
		check(t, unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now))
		shell(t, root, c.script)
		var err error
		image.Root, err = ListWritten(t.Context(), &list, root, time.Unix(now.Unix()), top+"/none")
		check(t, err)
		try := func(root string) error {
			return image.CheckRoot(root, bytes.NewReader(list.Bytes()), []string{"/mnt/point"})
		}
		if err := try(newRoot(c.overlay)); c.lacks == "" {
			check(t, err)
		} else {
			wantError(t, c.script, err, c.lacks+"; with Docker")
		}
		for _, copying := range []string{"cp -a $from/. .", "cp -r $from/. .", "tar -C $from -c . | tar -x"} {
			copied, err := os.MkdirTemp(top, "")
			shell(t, copied, "from="+root+"; "+copying)
			check(t, err, try(copied))
		}
		// A clone starts from an image that has the changes, and passes their list on.
		committed, err := os.MkdirTemp(top, "")
		check(t, err, os.WriteFile(committed+"/list", list.Bytes(), 0o600))
		shell(t, committed, "cp -a "+root+" image")
		clone := newRootOf(committed+"/image", c.overlay)
		tryClones := func(root string) error {
			var list bytes.Buffer
			id, err := ListWritten(t.Context(), &list, clone, time.Now(), committed+"/list")
			check(t, err)
			return (&Image{Manifest: Manifest{Root: id}}).CheckRoot(root, &list, []string{"/mnt/point"})
		}
		if check(t, tryClones(committed+"/image")); c.lacks != "" {
			wantError(t, "a clone after "+c.script, tryClones(newRoot(c.overlay)), c.lacks+"; with Docker")
		}
		// What it has removed since is not asked for.
		shell(t, clone, "rm -r ./*")
		check(t, tryClones(t.TempDir()))

		// Its own root may have moved on.
		shell(t, root, "rm -r ./*")
		check(t, try(root))
	}
}
