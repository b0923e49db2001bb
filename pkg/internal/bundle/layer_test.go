package bundle

import (
	"io/fs"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyAnEnginesOwnRootIsALayer(t *testing.T) {
	const (
		task   = "/run/containerd/io.containerd.runtime.v2.task/default/id"
		moby   = "/run/containerd/io.containerd.runtime.v2.task/moby/id"
		podman = "/pods/overlay-containers/id/userdata"
	)
	host := Host{Inspect: func(path string) (Source, error) {
		switch {
		case path == "/docker/containers/id/config.v2.json":
			return Source{Type: unix.S_IFREG}, nil
		case strings.HasSuffix(path, "-containers/id") && path != "/pods/overlay-containers/id" && path != "/pods/vfs-containers/id",
			strings.HasSuffix(path, ".json"):
			return Source{}, fs.ErrNotExist
		case strings.Contains(path, "view"):
			return Source{Type: unix.S_IFDIR, Flags: unix.ST_RDONLY}, nil
		}
		return Source{Type: unix.S_IFDIR, FileSystem: unix.OVERLAYFS_SUPER_MAGIC}, nil
	}}
	for name, c := range map[string]struct {
		dir, root string
		want      bool
	}{
		"any snapshotter of containerd's":    {task, task + "/rootfs/", true},
		"Docker's overlay2":                  {moby, "/docker/overlay2/hash/merged", true},
		"Docker's btrfs":                     {moby, "/docker/btrfs/subvolumes/hash", true},
		"Docker on containerd's store":       {moby, "/docker/rootfs/overlayfs/id", true},
		"Podman's overlay":                   {podman, "/pods/overlay/hash/merged", true},
		"Podman's vfs, in a transient store": {"/run/pods/vfs-containers/id/userdata", "/pods/vfs/dir/hash", true},
		"a step of Docker's BuildKit":        {"/docker/buildkit/executor/x", "/docker/buildkit/executor/x/rootfs", true},
		"a step of buildkitd":                {"/buildkit/runc-native/executor/x", "/buildkit/runc-native/executor/x/rootfs", true},

		"an overlay in a user's bundle":     {"/srv/executor/id", "/srv/executor/id/rootfs", false},
		"the host's root":                   {task, "/", false},
		"ctr run --rootfs":                  {task, "/srv/root", false},
		"podman run --rootfs":               {podman, "/srv/root", false},
		"a directory beside Podman's":       {podman, "/pods/mine/root", false},
		"the root of another task":          {"/bundle", task + "/rootfs", false},
		"the layer of another container":    {"/bundle", "/docker/overlay2/hash/merged", false},
		"a layer that is mounted read-only": {podman, "/pods/overlay/view/merged", false},
	} {
		if got := host.IsEngineLayer(c.dir, c.root); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
