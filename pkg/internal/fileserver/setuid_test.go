package fileserver

import (
	"encoding/binary"
	"errors"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/thread"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

const capabilityName = "security.capability"

var capability = append(binary.LittleEndian.AppendUint32(nil, 0x02000000), make([]byte, 16)...)

func isPrivileged(t *testing.T, path string) bool {
	_, err := unix.Getxattr(path, capabilityName, nil)
	return err == nil || stat(t, path).Mode&(unix.S_ISUID|unix.S_ISGID) != 0
}

func TestNoRouteMakesAFileSetuid(t *testing.T) {
	export := folder(t)
	d := startDouble(t, "", Export{Source: export, NoSetuid: true})
	setattr := func(node uint64, in fuse.SetattrIn) { d.ok(fuse.OpSetattr, node, encode(in)) }
	d.ok(fuse.OpCreate, root, encode(fuse.CreateIn{Flags: unix.O_RDWR, Mode: 0o6755}), cstring("create"))
	d.ok(fuse.OpMknod, root, encode(fuse.MknodIn{Mode: unix.S_IFREG | 0o6755}), cstring("mknod"))
	nameless := leadingID(d.ok(fuse.OpTmpfile, root, encode(fuse.CreateIn{Flags: unix.O_RDWR, Mode: 0o6755}), cstring("/")))
	equal(t, "a file with no name", modeOf(d, nameless)&0o7777, 0o755)
	for _, name := range []string{"create", "mknod"} {
		equal(t, name, describe(t, export+"/"+name), "0:0 755")
	}
	setattr(d.lookup(root, "mknod"), fuse.SetattrIn{Valid: fuse.SetMode, Mode: 0o7750})
	check(t, d.setxattr(d.lookup(root, "mknod"), capabilityName, capability))
	equal(t, "chmod", describe(t, export+"/mknod"), "0:0 1750")
	equal(t, "setcap", isPrivileged(t, export+"/mknod"), false)
	setattr(root, fuse.SetattrIn{Valid: fuse.SetMode, Mode: 0o2755})
	equal(t, "a directory", describe(t, export), "0:0 2755")

	// Tag and permissions, then id: everybody may run it.
	acl := []byte{2, 0, 0, 0}
	for _, word := range []uint32{7<<16 | 1, 0, 5<<16 | 4, 0, 5<<16 | 0x20, 0} {
		acl = binary.LittleEndian.AppendUint32(acl, word)
	}
	for name, change := range map[string]func(file uint64){
		"chmod":    func(file uint64) { setattr(file, fuse.SetattrIn{Valid: fuse.SetMode, Mode: 0o6755}) },
		"chown":    func(file uint64) { setattr(file, fuse.SetattrIn{Valid: fuse.SetUID, UID: 7}) },
		"truncate": func(file uint64) { setattr(file, fuse.SetattrIn{Valid: fuse.SetSize, Size: 1}) },
		"ACL":      func(file uint64) { check(t, d.setxattr(file, "system.posix_acl_access", acl)) },
		"link":     func(file uint64) { d.ok(fuse.OpLink, root, encode(file), cstring("another")) },
		"write":    func(file uint64) { check(t, d.write(file, d.open(file, unix.O_WRONLY), "x")) },
		"fallocate": func(file uint64) {
			d.ok(fuse.OpFallocate, file, encode(fuse.FallocateIn{Handle: d.open(file, unix.O_WRONLY), Length: 9}))
		},
	} {
		path := export + "/" + name
		// The kernel by itself leaves the setgid bit of a file that its group may not run.
		check(t, errors.Join(write(path, ""), unix.Chmod(path, 0o6701), unix.Setxattr(path, capabilityName, capability, 0)))
		d.open(d.lookup(root, "create"), unix.O_RDONLY) // The server reads those events.
		change(d.lookup(root, name))
		equal(t, "privileges after "+name, isPrivileged(t, path), false)
	}
}

func modeOf(d *double, node uint64) uint32 {
	out, _, _ := fuse.Cut[fuse.AttrOut](d.ok(fuse.OpGetattr, node))
	return out.Attr.Mode
}

func TestALayerKeepsSetuidBitsUnlessAMountOverlapsIt(t *testing.T) {
	s, lower := startSandbox(t, ""), folder(t)
	check(t, as(0, 0, nil, lower, "mkdir sub; touch single su; chmod 4755 su"))
	for _, overlap := range []string{"", "/sub", "/single"} {
		e := layerOn(overlayOn(t, lower))
		guest, source := s.share(e), folder(t)
		if overlap != "" {
			// By another path, which does not tell that it is the layer.
			check(t, unix.Mount(e.Source, source, "", unix.MS_BIND, ""))
			t.Cleanup(func() { _ = unix.Unmount(source, unix.MNT_DETACH) })
		}
		s.add(Export{Source: source + overlap, Budget: oneMiB, NoSetuid: true})
		check(t, as(0, 0, nil, guest, "touch sub/f; chmod 4755 sub/f single; mkdir d; cp -p su d; mv su d sub"))
		check(t, unix.Setxattr(guest+"/sub/f", capabilityName, capability, 0))
		for _, name := range []string{"sub/f", "single", "sub/su", "sub/d/su"} {
			equal(t, name+" with a mount of "+overlap, isPrivileged(t, e.Source+"/"+name), overlap == "")
		}
	}
}

// The server finds no file under that name, so it could not disarm one that left it.
func TestNoFileIsMovedByWayOfTheReservedName(t *testing.T) {
	layer := folder(t)
	check(t, as(0, 0, nil, layer, "mkdir sub; touch su .csbx; chmod 4755 su .csbx"))
	d := startDouble(t, "", layerOn(layer))
	d.add(Export{Source: layer + "/sub", Budget: oneMiB, NoSetuid: true})
	wantErr(t, "to it", d.try(fuse.OpRename, root, encode(uint64(root)), cstring("su"), cstring(".csbx")), unix.EBUSY)
	wantErr(t, "from it", d.try(fuse.OpRename, root, encode(d.lookup(root, "sub")), cstring(".csbx"), cstring("su")), unix.EBUSY)
}

func TestAPublicExportHasOnlyWhatAnyUserMayRead(t *testing.T) {
	export := folder(t)
	check(t, as(0, 0, nil, export, `mkdir -m 700 closed; mkdir -m 711 unlisted
		for f in open secret later closed/f unlisted/f; do echo text >$f; done; chmod 640 secret`))
	put(t, mountAt(t, export+"/closed/mount", "tmpfs", "mode=755")+"/f", "text")
	e := Export{Source: export, ReadOnly: true, Public: true, Root: true, Recursive: true}
	d := startDouble(t, "", e)
	equal(t, "mounts in a closed directory", len(d.add(e).Below), 0)
	later := d.lookup(root, "later")
	check(t, os.Chmod(export+"/later", 0o600))
	wantErr(t, "a file that was public when it was looked up", d.try(fuse.OpRead, later, encode(fuse.IOIn{Size: 9})), unix.EACCES)

	s := startSandbox(t, "")
	guest := s.mount(s.add(e))
	for path, want := range map[string]bool{"open": true, "unlisted/f": true, "secret": false, "closed/f": false} {
		equal(t, path, read(guest+"/"+path) == "text\n", want)
	}
	equal(t, "names", len(must(os.ReadDir(guest))(t)), 2)
	equal(t, "names in a directory that may only be searched", len(must(os.ReadDir(guest+"/unlisted"))(t)), 0)
	check(t, os.Chmod(export+"/secret", 0o644))
	s.sync()
	equal(t, "a file that has become public", read(guest+"/secret"), "text\n")
	check(t, os.Chmod(export+"/secret", 0o640))
	equal(t, "a closed source", read(s.share(Export{Source: export + "/closed", ReadOnly: true, Public: true})+"/f"), unix.ENOENT.Error())
	equal(t, "a secret source", read(s.share(Export{Source: export + "/secret", ReadOnly: true, Public: true})), unix.EACCES.Error())
}

func TestLandlockIsAskedBeforeAFileIsTruncated(t *testing.T) {
	_, host, guest := shared(t)
	put(t, host+"/f", "text")
	handled := uint64(unix.LANDLOCK_ACCESS_FS_TRUNCATE)
	rules, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&handled)), unsafe.Sizeof(handled), 0)
	if errno != 0 {
		t.Skipf("this kernel's Landlock has no right to truncate: %v", errno)
	}
	defer unix.Close(int(rules))
	wantErr(t, "open", thread.Dispose(func() error {
		if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, rules, 0, 0); errno != 0 {
			return errno
		}
		_, err := unix.Open(guest+"/f", unix.O_RDONLY|unix.O_TRUNC|unix.O_CLOEXEC, 0)
		return err
	}), unix.EACCES)
	equal(t, "contents", get(t, host+"/f"), "text")
}
