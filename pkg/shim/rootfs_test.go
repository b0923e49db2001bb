package shim

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/thread"
)

func TestARootWithMappedIDs(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("mounting needs root")
	}
	dir := t.TempDir()
	for _, name := range []string{"a/file", "b/other", "upper/own", "work/work"} {
		check(t, os.MkdirAll(filepath.Join(dir, name), 0o755))
	}
	maps := []string{"uidmap=0:1000:1,1:5000:10", "gidmap=0:2000:1"}
	overlay := append([]string{"lowerdir=" + dir + "/b:" + dir + "/a", "upperdir=" + dir + "/upper", "workdir=" + dir + "/work"}, maps...)
	for _, layer := range []*types.Mount{
		{Type: "bind", Source: dir + "/a", Options: append([]string{"rbind"}, maps...)},
		{Type: "overlay", Source: "overlay", Options: overlay},
	} {
		var stat unix.Stat_t
		err := thread.Dispose(func() error {
			if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
				return err
			}
			if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
				return err
			}
			return errors.Join(mountRoot([]*types.Mount{layer}, dir+"/root"), unix.Stat(dir+"/root/file", &stat))
		})
		if got := fmt.Sprint(stat.Uid, stat.Gid); err != nil || got != "1000 2000" {
			t.Errorf("%s: root's file belongs to %s (%v)", layer.Type, got, err)
		}
	}
}

func TestAMalformedIDMapIsRefused(t *testing.T) {
	for _, uids := range []string{"", "0:1", "0:1:2:3", "0:-1:2", "0:1:2,"} {
		if _, err := newUserNamespace(uids, "0:1:2"); !errdefs.IsInvalidArgument(err) {
			t.Errorf("%q: got %v", uids, err)
		}
	}
}
