package fileserver

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

func bindAt(t testing.TB, source, target string) {
	t.Helper()
	check(t, unix.Mount(source, target, "", unix.MS_BIND, ""))
	t.Cleanup(func() { _ = unix.Unmount(target, unix.MNT_DETACH) })
}

// The guest's own kernel would refuse most of these, so a double sends them.
func TestMountPointsCannotBeRemoved(t *testing.T) {
	for name, c := range map[string]struct{ recursive, later, alias bool }{
		"in the export":          {recursive: true},
		"left out of the export": {},
		"mounted later":          {recursive: true, later: true},
		"under another path":     {recursive: true, alias: true},
	} {
		t.Run(name, func(t *testing.T) {
			host, other := tmpfs(t), folder(t)
			check(t, as(0, 0, nil, host, "mkdir -p w/sub/folder w/empty; touch w/sub/file w/plain"))
			put(t, other+"/file", "bound")
			source := host + "/w"
			if c.alias {
				source = folder(t)
				bindAt(t, host+"/w", source)
				check(t, unix.Mount("", source, "", unix.MS_PRIVATE, ""))
			}
			mount := func() {
				put(t, mountAt(t, host+"/w/sub/folder", "tmpfs", "")+"/f", "kept")
				bindAt(t, other+"/file", host+"/w/sub/file")
			}
			if !c.later {
				mount()
			}
			d := startDouble(t, "", Export{Source: source, Recursive: c.recursive})
			sub := d.lookup(root, "sub")
			wantErr(t, "a first look at the mount table", d.try(fuse.OpUnlink, sub, cstring("none")), unix.ENOENT)
			if c.later {
				mount()
			}
			// A folder above a mount point may be renamed, as on the host.
			d.ok(fuse.OpRename, root, encode(root), cstring("sub"), cstring("moved"))

			for point, spare := range map[string]string{"folder": "empty", "file": "plain"} {
				remove := map[string]fuse.Opcode{"folder": fuse.OpRmdir, "file": fuse.OpUnlink}[point]
				exchange := encode(fuse.RenameIn{NewDir: sub, Flags: unix.RENAME_EXCHANGE})
				for what, err := range map[string]error{
					"remove":   d.try(remove, sub, cstring(point)),
					"move":     d.try(fuse.OpRename, sub, encode(root), cstring(point), cstring("new")),
					"replace":  d.try(fuse.OpRename, root, encode(sub), cstring(spare), cstring(point)),
					"exchange": d.try(fuse.OpRename2, root, exchange, cstring(spare), cstring(point)),
				} {
					wantErr(t, what+" the "+point, err, unix.EBUSY)
				}
			}
			equal(t, "the host's mounts", get(t, host+"/w/moved/folder/f")+" "+get(t, host+"/w/moved/file"), "kept bound")

			d.ok(fuse.OpRename, root, encode(root), cstring("empty"), cstring("folder"))
			check(t, d.try(fuse.OpRmdir, root, cstring("folder")))
			d.ok(fuse.OpRename, root, encode(root), cstring("moved"), cstring("sub"))
		})
	}
}

func TestEveryMountIsChecked(t *testing.T) {
	s, host := startSandbox(t, ""), tmpfs(t)
	check(t, as(0, 0, nil, host, "mkdir pts; echo covered >pts/under; echo covered >device"))
	mountAt(t, host+"/pts", "devpts", "newinstance")
	put(t, mountAt(t, host+"/fine", "tmpfs", "")+"/f", "shown")
	mountAt(t, host+"/fine/deep", "devpts", "newinstance")
	device := tmpfs(t) + "/device"
	check(t, unix.Mknod(device, unix.S_IFCHR, 0)) // no driver has this number
	bindAt(t, device, host+"/device")

	m := s.add(Export{Source: host, Recursive: true})
	equal(t, "hidden", strings.ReplaceAll(strings.Join(m.Hidden, "\n"), host, ""), `"/device" (a host device cannot be shared with a VM)
"/fine/deep" (the host's devpts cannot be shared with a VM)
"/pts" (the host's devpts cannot be shared with a VM)`)
	guest := s.mount(m)
	equal(t, "an ordinary mount", get(t, guest+"/fine/f"), "shown")
	equal(t, "the device", get(t, guest+"/device"), "")
	for _, name := range []string{"/pts", "/fine/deep"} {
		equal(t, "entries in "+name, len(must(os.ReadDir(guest+name))(t)), 0)
		wantErr(t, "writing to "+name, os.Mkdir(guest+name+"/d", 0o755), unix.EROFS)
	}
	_, err := s.client.Add(t.Context(), Export{Owner: "container", Source: host + "/pts"})
	wantText(t, err, "devpts")
}

func TestWhatAMountCoversStaysHidden(t *testing.T) {
	host := tmpfs(t)
	check(t, as(0, 0, nil, host, "mkdir masked; echo secret >masked/key"))
	mountAt(t, host+"/masked", "tmpfs", "")
	d := startDouble(t, "", Export{Source: host, Recursive: true})
	equal(t, "the node of a covered file", d.lookup(d.lookup(root, "masked"), "key"), 0)
}

func TestMountsBelowKeepTheirFlags(t *testing.T) {
	s, host := startSandbox(t, ""), tmpfs(t)
	for name, flag := range map[string]uintptr{"ro": unix.MS_RDONLY, "noexec": unix.MS_NOEXEC, "plain": 0} {
		check(t, as(0, 0, nil, mountAt(t, host+"/"+name, "tmpfs", ""), "cp /bin/true ."))
		check(t, unix.Mount("", host+"/"+name, "", unix.MS_REMOUNT|unix.MS_BIND|flag, ""))
	}
	guest := s.share(Export{Source: host, Recursive: true})
	check(t, as(0, 0, nil, guest, `plain/true; ro/true; : >plain/f; mountpoint -q plain; [ "$(find . -xdev -name true)" = "" ]`))
	wantErr(t, "ro", os.Mkdir(guest+"/ro/d", 0o755), unix.EROFS)
	wantErr(t, "noexec", unix.Access(guest+"/noexec/true", unix.X_OK), unix.EACCES)

	guest = s.share(Export{Source: host, Recursive: true, ReadOnly: true})
	wantErr(t, "below a read-only source", os.Mkdir(guest+"/plain/d", 0o755), unix.EROFS)
}

func TestAHungSourceStallsOnlyItself(t *testing.T) {
	// One sandbox's mount stands for a network file system, and its server for the network.
	remote, _, far := shared(t)
	s, near := startSandbox(t, ""), folder(t)
	hung, healthy := s.share(Export{Owner: "a", Source: far}), s.share(Export{Owner: "b", Source: near})
	check(t, os.Mkdir(near+"/below", 0o755))
	bindAt(t, far, near+"/below")
	put(t, hung+"/f", "")

	results := make(chan error, 64)
	remote.whileStopped(func() {
		for i := range cap(results) {
			go func() { results <- os.WriteFile(fmt.Sprint(hung, "/", i), make([]byte, 1<<20), 0o644) }()
		}
		// Adding the source takes as long as its mount is given to answer, so the
		// requests above have arrived.
		m := s.add(Export{Owner: "c", Source: near, Recursive: true})
		equal(t, "hidden", fmt.Sprint(m.Hidden), fmt.Sprintf("[%q (it does not answer)]", near+"/below"))

		put(t, healthy+"/f", "from the guest")
		put(t, near+"/f", get(t, near+"/f")+" and the host")
		check(t, errors.Join(s.ask("sync"), s.ask("flush")))
		equal(t, "the healthy mount", get(t, healthy+"/f"), "from the guest and the host")
		check(t, s.client.Release(t.Context(), "c"))
		equal(t, "calls that ended on the hung mount", len(results), 0)
	})
	for range cap(results) {
		check(t, <-results)
	}
}
