package fileserver

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestConfinement(t *testing.T) {
	export := folder(t)
	groups := must(syscall.Getgroups())(t)
	check(t, syscall.Setgroups([]int{50}))
	defer func() { check(t, syscall.Setgroups(groups)) }()
	stray := must(unix.FcntlInt(open(t, folder(t), os.O_RDONLY).Fd(), unix.F_DUPFD, 100))(t)
	defer unix.Close(stray)

	d := startDouble(t, "", Export{Source: export})
	const kept = "00000000800000cb"
	for _, thread := range must(filepath.Glob(d.proc("task/*")))(t) {
		for name, want := range map[string]string{
			"CapPrm": kept, "CapEff": kept, "CapBnd": kept, "CapInh": "0000000000000000", "CapAmb": "0000000000000000",
			"NoNewPrivs": "1", "Seccomp": "2", "Groups": "",
		} {
			equal(t, name, statusField(t, thread+"/status", name), want)
		}
		equal(t, "entries in the root", len(must(os.ReadDir(thread+"/root"))(t)), 0)
	}
	for _, ns := range []string{"mnt", "net", "pid", "ipc", "uts"} {
		if must(os.Readlink(d.proc("ns/"+ns)))(t) == must(os.Readlink("/proc/self/ns/"+ns))(t) {
			t.Errorf("it shares the %s namespace", ns)
		}
	}
	equal(t, "mounts", strings.Count(get(t, d.proc("mountinfo")), "\n"), 1)
	wantErr(t, "writing to the root", os.Mkdir(d.proc("root/d"), 0o755), unix.EROFS)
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
