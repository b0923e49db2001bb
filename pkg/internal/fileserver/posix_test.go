package fileserver

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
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
			t.Parallel()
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

// as runs a shell script in dir as another user.
func as(uid, gid uint32, groups []uint32, dir, script string) error {
	cmd := exec.Command("sh", "-ec", `cd "$0"; `+script, dir)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: gid, Groups: groups}}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

func describe(t *testing.T, path string) string {
	st := stat(t, path)
	return fmt.Sprintf("%d:%d %o", st.Uid, st.Gid, st.Mode&0o7777)
}

func TestOwnersAndModes(t *testing.T) {
	eachKind(t, "", func(t *testing.T, _ *sandbox, host, guest string) {
		check(t, as(0, 0, nil, guest, "umask 22; mkdir own team; chown 1234:1234 own; chgrp 50 team; chmod 2770 team"))
		check(t, as(1234, 1234, []uint32{50}, guest, `umask 27; : >own/f; mkdir own/d team/d; ln -s f own/l; mkfifo own/p
			: >team/f; : >own/g; chgrp 50 own/g; chmod 2755 own/g`))
		for name, want := range map[string]string{
			"own/f": "1234:1234 640", "own/d": "1234:1234 750", "own/l": "1234:1234 777", "own/p": "1234:1234 640",
			"team/f": "1234:50 640", "team/d": "1234:50 2750", "own/g": "1234:50 2755",
		} {
			equal(t, name+" on the host", describe(t, host+"/"+name), want)
			equal(t, name+" in the guest", describe(t, guest+"/"+name), want)
		}
		for _, script := range []string{": >own/x", "cat own/f", "ls team", "chmod 777 own"} {
			if as(999, 999, nil, guest, script) == nil {
				t.Errorf("a stranger may run %q", script)
			}
		}
	})
}

func TestACLsAreEnforcedAndInherited(t *testing.T) {
	s, host := startSandbox(t, ""), tmpfs(t)
	if _, err := unix.Getxattr(host, "system.posix_acl_default", nil); errors.Is(err, unix.EOPNOTSUPP) {
		t.Skip("this kernel's tmpfs has no ACLs")
	}
	// Tag and permissions, then id: owner rwx, user 999 r-x, group none, mask rwx, others none.
	acl := []byte{2, 0, 0, 0}
	for _, word := range []uint32{7<<16 | 1, 0, 5<<16 | 2, 999, 4, 0, 7<<16 | 0x10, 0, 0x20, 0} {
		acl = binary.LittleEndian.AppendUint32(acl, word)
	}
	plain := s.share(Export{Source: tmpfs(t)})
	check(t, as(0, 0, nil, plain, "umask 77; echo secret >f"))
	check(t, unix.Setxattr(plain+"/f", "system.posix_acl_access", acl, 0))
	check(t, as(999, 999, nil, plain, "cat f"))

	check(t, unix.Setxattr(host, "system.posix_acl_default", acl, 0))
	guest := s.share(Export{Source: host})
	check(t, as(0, 0, nil, guest, "umask 77; echo secret >f; mkdir d; chgrp 50 d; chmod g+s d"))
	check(t, unix.Setxattr(guest+"/d", "system.posix_acl_access", acl, 0))
	equal(t, "a setgid folder", describe(t, host+"/d"), "0:50 2770")
	equal(t, "mode, which the umask must not touch", describe(t, host+"/f"), "0:0 660")
	check(t, as(999, 999, nil, guest, "cat f"))
	if as(998, 0, nil, guest, "cat f") == nil {
		t.Error("the group may read, though the ACL gives it nothing")
	}
	check(t, unix.Removexattr(host+"/f", "system.posix_acl_access"))
	s.sync()
	if as(999, 999, nil, guest, "cat f") == nil {
		t.Error("the guest still honours an ACL that the host removed")
	}
}

func TestUnlinkedOpenFile(t *testing.T) {
	eachKind(t, `"CachedDescriptors":8`, func(t *testing.T, s *sandbox, _, guest string) {
		f := open(t, guest+"/f", os.O_CREATE|os.O_RDWR)
		check(t, os.Remove(guest+"/f"))
		for i := range 32 {
			put(t, fmt.Sprint(guest, "/", i), "pushes descriptors out of the cache")
		}
		s.sync()
		must(f.WriteString("hello"))(t)
		check(t, errors.Join(f.Truncate(4), f.Chmod(0o600), f.Sync()))
		check(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
		equal(t, "contents", string(must(io.ReadAll(io.NewSectionReader(f, 0, 99)))(t)), "hell")
		equal(t, "links", must(f.Stat())(t).Sys().(*syscall.Stat_t).Nlink, 0)
	})
}

func TestFlushWritesBackMappings(t *testing.T) {
	eachKind(t, "", func(t *testing.T, s *sandbox, host, guest string) {
		const size = 8 << 20
		f := open(t, guest+"/f", os.O_CREATE|os.O_RDWR)
		check(t, f.Truncate(size))
		mapped := must(unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
		defer func() { check(t, unix.Munmap(mapped)) }()
		// Every other page, to make more requests than the kernel issues at once.
		// The kernel writes them, since Go cannot stop a thread in a page fault.
		random := open(t, "/dev/urandom", os.O_RDONLY)
		for at := 0; at < size; at += 8192 {
			must(random.Read(mapped[at : at+16]))(t)
		}
		check(t, s.ask("flush"))
		if get(t, host+"/f") != string(mapped) {
			t.Error("the host lacks bytes that were written through the mapping")
		}
	})
}

func TestSocketsAndFIFOs(t *testing.T) {
	s, host, guest := shared(t)
	listener := must(net.Listen("unix", guest+"/s"))(t)
	check(t, must(net.Dial("unix", guest+"/s"))(t).Close())
	check(t, listener.Close())
	check(t, as(0, 0, nil, guest, `mkfifo p; echo hi >p & [ "$(cat p)" = hi ]`))

	listener = must(net.Listen("unix", host+"/own"))(t)
	defer listener.Close()
	for _, path := range []string{guest + "/own", s.share(Export{Source: host + "/own"})} {
		equal(t, "type", stat(t, path).Mode&unix.S_IFMT, unix.S_IFSOCK)
		_, err := net.Dial("unix", path)
		wantErr(t, "connecting to a host socket", err, unix.ECONNREFUSED)
	}
	equal(t, "type", stat(t, s.share(Export{Source: host + "/p"})).Mode&unix.S_IFMT, unix.S_IFIFO)
	check(t, s.ask("flush"))
}

func TestNestedMounts(t *testing.T) {
	s, host := startSandbox(t, ""), tmpfs(t)
	for _, name := range []string{"/a", "/b"} {
		put(t, mountAt(t, host+name, "tmpfs", "size=1m")+"/f", name)
	}
	equal(t, "host inode numbers", stat(t, host+"/a/f").Ino, stat(t, host+"/b/f").Ino)
	guest := s.share(Export{Source: host, Recursive: true})
	if os.SameFile(must(os.Stat(guest+"/a/f"))(t), must(os.Stat(guest+"/b/f"))(t)) {
		t.Error("two files have one device and inode number")
	}
	equal(t, "contents", get(t, guest+"/b/f"), "/b")
	var fs unix.Statfs_t
	check(t, unix.Statfs(guest+"/a", &fs))
	equal(t, "size", fs.Blocks*uint64(fs.Frsize), 1<<20)
	wantErr(t, "rename across mounts", os.Rename(guest+"/a/f", guest+"/f"), unix.EXDEV)

	_, err := os.Stat(s.share(Export{Source: host}) + "/a/f")
	wantErr(t, "a file below a mount that was left out", err, unix.ENOENT)
}

func TestOverlayCopyUp(t *testing.T) {
	lower := folder(t)
	check(t, os.MkdirAll(lower+"/bin/mounted", 0o755))
	put(t, lower+"/bin/a", "old")
	check(t, os.Link(lower+"/bin/a", lower+"/bin/b"))
	s, host := startSandbox(t, `"CachedDescriptors":8`), overlayOn(t, lower)
	guest := s.share(Export{Source: host, Root: true})
	put(t, mountAt(t, guest+"/bin/mounted", "tmpfs", "")+"/f", "kept")
	equal(t, "both links", get(t, guest+"/bin/a")+get(t, guest+"/bin/b"), "oldold")

	// This parts the links, as it does under runc, and copies up their folder.
	put(t, guest+"/bin/b", "new")
	check(t, os.Chmod(host+"/bin", 0o711))
	must(os.ReadDir(guest))(t)
	s.sync()
	equal(t, "on the host", get(t, host+"/bin/a")+get(t, host+"/bin/b"), "oldnew")
	equal(t, "in the guest", get(t, guest+"/bin/a")+get(t, guest+"/bin/b"), "oldnew")
	equal(t, "the mount below", get(t, guest+"/bin/mounted/f"), "kept")
}

func TestHostCanRunWhatTheGuestWrote(t *testing.T) {
	eachKind(t, "", func(t *testing.T, s *sandbox, host, guest string) {
		check(t, as(0, 0, nil, guest, "cp /bin/true t; ./t"))
		check(t, s.ask("flush"))
		check(t, exec.Command(host+"/t").Run())
	})
}

func TestARunningProgramIsNotTruncated(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	check(t, as(0, 0, nil, host, "mkdir usr; cp /bin/cat cat; cp cat usr"))
	guest := s.share(Export{Source: host, Root: true})
	// The relay itself answers the open of the first.
	for _, name := range []string{"/usr/cat", "/cat"} {
		cat := exec.Command(guest + name)
		stdin := must(cat.StdinPipe())(t)
		check(t, cat.Start())
		for _, mode := range []int{os.O_WRONLY, os.O_RDONLY} {
			_, err := os.OpenFile(guest+name, mode|os.O_TRUNC, 0)
			wantErr(t, name, err, unix.ETXTBSY)
		}
		equal(t, "it is whole", get(t, host+name) == get(t, "/bin/cat"), true)
		check(t, errors.Join(stdin.Close(), cat.Wait()))
		open(t, guest+name, os.O_RDONLY|os.O_TRUNC)
		equal(t, "its size after it has ended", stat(t, host+name).Size, 0)
	}
}

func TestTreeLargerThanTheLimits(t *testing.T) {
	const perFolder = 100
	folders, limits := 40, `"Nodes":2000,"Descriptors":16,"CachedDescriptors":8`
	if stress {
		folders, limits = 1400, "" // past the point where the guest is told to forget
	}
	s, host := startSandbox(t, limits), tmpfs(t)
	name := func(i int) string { return fmt.Sprintf("/%d/deep/%d", i/perFolder, i) }
	for i := range folders * perFolder {
		check(t, os.MkdirAll(filepath.Dir(host+name(i)), 0o755))
		put(t, host+name(i), name(i))
	}
	guest := s.share(Export{Source: host})
	for i := range folders * perFolder {
		if i%perFolder == 0 {
			s.sync() // or on a busy machine the limit comes before the guest has forgotten anything
		}
		equal(t, "contents", get(t, guest+name(i)), name(i))
	}
	equal(t, "the first file again", get(t, guest+name(0)), name(0))
	if held := len(must(os.ReadDir(s.proc("fd")))(t)); !stress && held > 64 {
		t.Errorf("the server holds %d descriptors", held)
	}
	check(t, os.RemoveAll(guest+"/0"))
	equal(t, "folders left", len(must(os.ReadDir(host))(t)), folders-1)
}
