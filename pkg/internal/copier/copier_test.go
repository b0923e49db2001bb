package copier

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	fusefs "github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
	"github.com/csbx/csbx/test/unit"
)

const (
	patience           = time.Minute
	sandbox, uid, gid  = 1 << 30, 1234, 5678
	roleVariable, part = "CSBX_TEST_ROLE", 1 << 20
)

var rules = transfer.Rules{Fidelity: transfer.Faithful, UID: uid, GID: gid}

// TestMain runs the tests in a mount namespace of their own, and plays their children.
func TestMain(m *testing.M) {
	helper.Dispatch()
	switch role := os.Getenv(roleVariable); {
	case role == "cp":
		_, _ = receive(os.Stdin, os.Args[1])
	case role == "fuse":
		serveFUSE(os.Args[1], os.Args[2])
	case role == "" && os.Geteuid() == 0:
		tests := child("tests", os.Args[1:]...)
		tests.Stdout, tests.Stderr = os.Stdout, os.Stderr
		tests.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
		runtime.LockOSThread() // The signal comes when the thread ends, not the process.
		_ = tests.Run()
		os.Exit(tests.ProcessState.ExitCode())
	case role == "tests":
		os.Exit(m.Run())
	default:
		fmt.Println("skipped: confining a process takes root")
	}
}

func child(role string, args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	return cmd
}

var check = unit.Check

func shell(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
	return string(output)
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func receive(stream io.Reader, dest string) (string, error) {
	d, err := NewDecoder(context.Background(), stream, sandbox)
	if err != nil {
		return "", err
	}
	defer d.Close()
	return transfer.Root{}.ReceiveFrom(d, dest, "name", rules)
}

// onFUSE returns a directory that links no unnamed file, and admits only root. Its
// server is a process, since this one cannot answer while it starts a child there.
func onFUSE(t *testing.T) string {
	dir := t.TempDir()
	server := child("fuse", t.TempDir(), dir)
	_, inErr := server.StdinPipe()
	output, outErr := server.StdoutPipe()
	check(t, errors.Join(inErr, outErr, server.Start()))
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	if failure, _ := io.ReadAll(output); len(failure) > 0 {
		t.Skipf("no FUSE: %s", failure)
	}
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// serveFUSE closes stdout once it has mounted, and returns when stdin ends.
func serveFUSE(source, dir string) {
	root, err := fusefs.NewLoopbackRoot(source)
	if err == nil {
		_, err = fusefs.Mount(dir, root, &fusefs.Options{MountOptions: fuse.MountOptions{DirectMountStrict: true}})
	}
	if err != nil {
		fmt.Println(err)
	}
	os.Stdout.Close()
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// onTmpfs returns a directory that has unnamed files.
func onTmpfs(t *testing.T) string {
	dir := t.TempDir()
	check(t, unix.Mount("test", dir, "tmpfs", 0, "size=16m"))
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

var disks = map[string]func(*testing.T) string{"local": onTmpfs, "FUSE": onFUSE}

func TestACopyIsWhole(t *testing.T) {
	from := t.TempDir()
	shell(t, from, `mkdir -p d/locked; seq 200000 >d/locked/big; : >d/empty; ln -s /etc d/l; mkfifo d/fifo
		chmod 4751 d/locked/big; chmod 555 d/locked d; touch -h -d @1000000000 d/* d/locked/big d`)
	for name, disk := range disks {
		t.Run(name, func(t *testing.T) {
			to := disk(t)
			copyOut := func(source, dest, wantLeftOut string) {
				t.Helper()
				var stream bytes.Buffer
				check(t, transfer.Root{}.Send(&stream, from+source, false))
				if leftOut, err := receive(&stream, to+dest); leftOut != wantLeftOut || err != nil {
					t.Fatalf("%s to %s left out %s, and gave %v", source, dest, leftOut, err)
				}
			}
			// The second time, files are replaced in directories that the owner cannot write to.
			for range 2 {
				copyOut("/d", "/", `"name/fifo"`)
				copyOut("/d/locked/big", "/file", "")
				shell(t, to, "chown 0 name/locked")
			}
			copyOut("/d/l", "/link", "")
			got := shell(t, to, "cmp file "+from+"/d/locked/big; cmp file name/locked/big; ls -A . name; stat -c '%a %u:%g %Y' file link name/locked/big name/l; stat -c '%a %u:%g' name")
			want := ".:\nfile\nlink\nname\n\nname:\nempty\nl\nlocked\n" + strings.Repeat("751 1234:5678 1000000000\n777 1234:5678 1000000000\n", 2) + "555 1234:5678\n"
			if got != want {
				t.Errorf("got\n%s", got)
			}
		})
	}
}

func messages(changes ...protocol.Change) string {
	var out strings.Builder
	for _, change := range changes {
		_ = protocol.Write(&out, change) // A builder takes anything.
	}
	return out.String()
}

var top = protocol.Change{Path: []byte("."), Mode: fs.ModeDir | 0o755}

func fileAt(path string, size int64) protocol.Change {
	return protocol.Change{Path: []byte(path), Mode: 0o644, Size: size}
}

func TestFailuresKeepTheirIdentity(t *testing.T) {
	dir := t.TempDir()
	check(t, errors.Join(os.Mkdir(dir+"/name", 0o755), os.WriteFile(dir+"/name/point", nil, 0o644)))
	check(t, unix.Mount(dir+"/name/point", dir+"/name/point", "", unix.MS_BIND, ""))
	defer func() { check(t, unix.Unmount(dir+"/name/point", 0)) }()
	if _, err := receive(strings.NewReader(messages(top, fileAt("point", 0))), dir); !strings.Contains(fmt.Sprint(err), `"name/point": device or resource busy`) {
		t.Errorf("replacing a mount point gave %v", err)
	}
	if _, err := receive(strings.NewReader(messages(protocol.Change{End: protocol.Answer(protocol.ErrNotRunning)})), dir); !errors.Is(err, protocol.ErrNotRunning) {
		t.Errorf("the guest's failure came as %v", err)
	}
	if _, err := receive(io.MultiReader(strings.NewReader(messages(top)), iotest.ErrReader(protocol.ErrNoAnswer)), dir); !errors.Is(err, protocol.ErrNoAnswer) {
		t.Errorf("the stream's failure came as %v", err)
	}
}

// startHalfACopy returns a cp that has written half of a file, and its helpers.
func startHalfACopy(t *testing.T, dest string, changes ...protocol.Change) (cp *exec.Cmd, helpers []string) {
	cp = child("cp", dest)
	stream, err := cp.StdinPipe()
	check(t, errors.Join(err, cp.Start()))
	t.Cleanup(func() { _, _ = cp.Process.Kill(), cp.Wait() })
	// No pipe holds this much, so the helper has begun to write when this returns.
	_, err = io.WriteString(stream, messages(changes...)+strings.Repeat("x", part))
	check(t, err)
	all, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range all {
		if statusOf(process)["PPid"] == strconv.Itoa(cp.Process.Pid) {
			helpers = append(helpers, process)
		}
	}
	if len(helpers) == 0 {
		t.Fatal("there is no helper")
	}
	return cp, helpers
}

func statusOf(process string) map[string]string {
	text, _ := os.ReadFile(process + "/status") // It may have ended.
	status := map[string]string{}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		status[key] = strings.Join(strings.Fields(value), " ")
	}
	return status
}

func TestAKilledCopyLeavesNothing(t *testing.T) {
	for name, disk := range disks {
		for kind, changes := range map[string][]protocol.Change{"file": {fileAt(".", 2*part)}, "directory": {top, fileAt("f", 2*part)}} {
			t.Run(name+" "+kind, func(t *testing.T) {
				dir := disk(t)
				cp, helpers := startHalfACopy(t, dir, changes...)
				if name == "local" {
					// As when the whole cgroup is killed.
					pid, _ := strconv.Atoi(filepath.Base(helpers[0]))
					check(t, errors.Join(cp.Process.Signal(unix.SIGSTOP), unix.Kill(pid, unix.SIGKILL)))
				}
				check(t, cp.Process.Kill())
				for _, helper := range helpers {
					eventually(t, "the helper has ended", func() bool { return cmp.Or(statusOf(helper)["State"], "Z")[0] == 'Z' })
				}
				if left := shell(t, dir, "find . ! -type d"); left != "" {
					t.Errorf("it left %s", left)
				}
			})
		}
	}
}

func TestTheLiveHelperIsConfined(t *testing.T) {
	const none, override = "0000000000000000", "000000000000000a"
	directory := []protocol.Change{top, fileAt("f", 2*part)}
	for name, c := range map[string]struct {
		before, root, capabilities string
		fsuid                      int
		changes                    []protocol.Change
	}{
		"a file":                {capabilities: none, fsuid: sandbox, changes: []protocol.Change{fileAt(".", 2*part)}},
		"a new directory":       {capabilities: none, fsuid: uid, changes: directory},
		"the owner's directory": {before: "mkdir -p name/d; chown -R 1234 name", root: "d\n", capabilities: none, fsuid: uid, changes: directory},
		"another's directory":   {before: "mkdir -p name/d; chown 1234 name", root: "d\n", capabilities: override, fsuid: uid, changes: directory},
	} {
		t.Run(name, func(t *testing.T) {
			dir := onTmpfs(t)
			shell(t, dir, "touch beside; "+c.before)
			leaked, err := unix.Open(dir, unix.O_DIRECTORY, 0) // Not close-on-exec.
			check(t, err)
			defer unix.Close(leaked)
			_, helpers := startHalfACopy(t, dir, c.changes...)
			helper := helpers[0]
			threads, _ := filepath.Glob(helper + "/task/*")
			writers := 0
			for _, thread := range threads {
				status := statusOf(thread)
				ids := strings.Fields(status["Uid"])
				if status["CapPrm"] == c.capabilities && ids[3] == strconv.Itoa(c.fsuid) {
					writers++
				} else if status["CapPrm"] != none || ids[3] != strconv.Itoa(sandbox) {
					t.Errorf("a thread has the uids %s and the capabilities %s", ids, status["CapPrm"])
				}
				if slices.Contains(append(ids, strings.Fields(status["Gid"])...), "0") || status["Groups"] != "" || status["Seccomp"] != "2" || status["NoNewPrivs"] != "1" {
					t.Errorf("a thread has %v", status)
				}
			}
			if root := shell(t, helper+"/root", "ls -A"); root != c.root || writers == 0 || len(helpers) > 1 {
				t.Errorf("of the helpers %v, the first has %d writers, and its root holds %q", helpers, writers, root)
			}
			for _, kind := range []string{"net", "pid", "ipc"} {
				if links := strings.Fields(shell(t, "/", "readlink /proc/self/ns/"+kind+" "+helper+"/ns/"+kind)); links[0] == links[1] {
					t.Errorf("it shares the namespace %s", links[0])
				}
			}
			expected := regexp.MustCompile(`^(pipe:.*|socket:.*|anon_inode:.*|/|` + dir + `/(name|(name/)?#\d+ \(deleted\)))$`)
			for target := range strings.Lines(shell(t, helper, "readlink fd/*")) {
				if !expected.MatchString(strings.TrimSpace(target)) {
					t.Errorf("it has %s open", target)
				}
			}
		})
	}
}

// probe is confined as for a directory of root's, and names each misdeed that works.
var probe = func() helper.Program[helper.Identity] {
	policy := helper.CopyDirectory
	policy.Name = "probe"
	return helper.Register(policy, tryMisdeeds)
}()

func tryMisdeeds(self *helper.Self, id helper.Identity) (worked error) {
	if err := self.Confine(id); err != nil {
		return err
	}
	targetFD := int(self.Files.One(helper.Target).Fd())
	open := func(dir int, name string, flags int, mode uint32) error {
		_, err := unix.Openat(dir, name, flags, mode)
		return err
	}
	const create = unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL
	made, err := unix.Openat(targetFD, "new", create, 0o755)
	if err != nil {
		return fmt.Errorf("nothing, not even make a file: %w", err)
	}
	_, socketErr := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	_, openat2Err := unix.Openat2(targetFD, "old", &unix.OpenHow{})
	for name, err := range map[string]error{
		"read":           open(targetFD, "old", unix.O_RDONLY, 0),
		"write":          open(targetFD, "old", unix.O_WRONLY|unix.O_CREAT, 0),
		"openat2":        openat2Err,
		"climb":          open(targetFD, "../beside", unix.O_DIRECTORY, 0),
		"climb in /proc": open(int(self.Descriptors.Fd()), "../root", unix.O_DIRECTORY, 0),
		"create setuid":  open(targetFD, "setuid", create, 0o4755),
		"chmod setgid":   unix.Fchmod(made, 0o2755),
		"chown":          unix.Fchown(made, uid, gid),
		"mknod":          unix.Mknodat(targetFD, "fifo", unix.S_IFIFO, 0),
		"socket":         socketErr,
	} {
		if err == nil {
			worked = errors.Join(worked, errors.New(name))
		}
	}
	return worked
}

func TestAHelperCanOnlyMakeFilesInItsDirectory(t *testing.T) {
	dir := t.TempDir()
	shell(t, dir, "mkdir name beside; touch name/old")
	directory, err := os.Open(dir + "/name")
	check(t, err)
	defer directory.Close()
	process, err := probe.Start(helper.Options{}, helper.Identity{Sandbox: sandbox}, helper.Files{helper.Target: {directory}})
	check(t, err)
	defer process.Close()
	check(t, process.Wait())
}
