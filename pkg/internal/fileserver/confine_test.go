package fileserver

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/passthrough"
	"github.com/csbx/csbx/pkg/internal/helper"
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

// These two are going away.
var systemCalls = helper.FileServer.Seccomp

func serve(limits func() (passthrough.Limits, error)) error {
	hostLimits = limits
	return Main()
}

// filterProbes each make one harmless call under the server's filter.
var filterProbes = map[string]func(){
	"allowed": func() { unix.Umask(0) },
	"socket":  func() { _, _ = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0) },
	"exec":    func() { _ = unix.Exec("", nil, nil) },
	"setuid":  func() { _, _, _ = unix.RawSyscall(unix.SYS_SETUID, 0, 0, 0) },
	"code":    func() { _, _ = unix.Mmap(-1, 0, 4096, unix.PROT_EXEC, unix.MAP_PRIVATE|unix.MAP_ANON) },
	"process": func() { _, _, _ = unix.RawSyscall(unix.SYS_CLONE, unix.CLONE_SIGHAND, 0, 0) },
}

func TestFilterKillsOnOtherCalls(t *testing.T) {
	for name := range filterProbes {
		cmd := exec.Command("/proc/self/exe", probeArg, name)
		cmd.Dir = t.TempDir() // for any core dump
		err := cmd.Run()
		if name == "allowed" {
			check(t, err)
		} else {
			equal(t, name, cmd.ProcessState.Sys().(syscall.WaitStatus).Signal(), unix.SIGSYS)
		}
	}
}
