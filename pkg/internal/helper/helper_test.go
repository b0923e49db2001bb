package helper

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/unit"
)

const sandbox, owner = 1 << 30, 1234

// idlers confine themselves by each policy, say so, and wait for their parent.
var idlers = map[string]Program[Identity]{}

func TestMain(m *testing.M) {
	for _, policy := range []Policy{Monitor, StandIn, FileServer, EgressProxy, SocketForwarder, CopyFile} {
		idlers[policy.Name] = Register(policy, func(self *Self, id Identity) error {
			if err := self.Confine(id); err != nil {
				return err
			}
			_, err := self.Link.Write([]byte{0})
			self.AwaitParentExit()
			return err
		})
	}
	Dispatch()
	m.Run()
}

var check = unit.Check

func startIdler(t *testing.T, name string, id Identity) *Process {
	if os.Geteuid() != 0 {
		t.Skip("confining a process takes root")
	}
	process, err := idlers[name].Start(Options{}, id, nil)
	check(t, err)
	t.Cleanup(process.Kill)
	if _, err := process.Link.Read(make([]byte, 1)); err != nil {
		t.Fatal(err, process.Wait())
	}
	return process
}

// The rights are spelt out again here, so that no policy widens unnoticed. Package
// copier tests those whose root is a directory.
func TestEachPolicyIsInForceOnEveryThread(t *testing.T) {
	leaked, err := unix.Open("/", unix.O_DIRECTORY, 0) // Not close-on-exec.
	check(t, err)
	defer unix.Close(leaked)
	_ = syscall.Setgroups([]int{50}) // It takes root, as the cases do.
	for name, want := range map[string]struct {
		uid, capabilities int
		namespaces        string
	}{
		"csbx-monitor":      {sandbox, 1 << unix.CAP_NET_ADMIN, "mnt pid net ipc uts"},
		"csbx-standin":      {sandbox, 0, "mnt"},
		"csbx-fileserver":   {0, 0x800000cb, "mnt pid net ipc uts"},
		"csbx-egress-proxy": {sandbox, 0, "mnt pid ipc uts"},
		"csbx-socket":       {0, 0, "mnt pid net ipc uts"},
		"csbx-copy":         {sandbox, 0, "pid net ipc uts"},
	} {
		t.Run(name, func(t *testing.T) {
			proc := fmt.Sprint("/proc/", startIdler(t, name, Identity{Sandbox: sandbox, Owner: IDs{0, owner}}).PID())
			threads, _ := filepath.Glob(proc + "/task/*")
			for _, thread := range threads {
				text, err := os.ReadFile(thread + "/status")
				check(t, err)
				status := strings.Join(strings.Fields(string(text)), " ")
				for _, field := range []string{
					fmt.Sprintf(" %d Gid:", want.uid), "Groups: NStgid", "CapAmb: 0000000000000000", "NoNewPrivs: 1", "Seccomp: 2",
					fmt.Sprintf("CapInh: %016x CapPrm: %016x CapEff: %016[2]x", 0, want.capabilities),
				} {
					if !strings.Contains(status, field) {
						t.Errorf("there is no %q in %s", field, status)
					}
				}
				if entries, err := os.ReadDir(thread + "/root"); len(entries) > 0 || err != nil || !errors.Is(os.Mkdir(thread+"/root/d", 0), unix.EROFS) {
					t.Errorf("its root is writable, or holds %v (%v)", entries, err)
				}
			}
			var own []string
			for kind := range strings.FieldsSeq("mnt pid net ipc uts") {
				if !sameFile(proc+"/ns/"+kind, "/proc/self/ns/"+kind) {
					own = append(own, kind)
				}
			}
			if got := strings.Join(own, " "); got != want.namespaces || len(threads) == 0 {
				t.Errorf("it has the namespaces %q, and %d threads", got, len(threads))
			}
			if mounts, _ := os.ReadFile(proc + "/mountinfo"); slices.Contains(own, "mnt") && strings.Count(string(mounts), "\n") != 1 {
				t.Errorf("it has the mounts %s", mounts)
			}
			ways, _ := filepath.Glob(proc + "/fd/*")
			for _, way := range append(ways, proc+"/cwd") {
				if sameFile(way+strings.Repeat("/..", 8), "/") {
					t.Errorf("%s leads to the host's root", way)
				}
			}
		})
	}
}

func sameFile(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}

func TestOnlyACommittedHelperOutlivesItsParent(t *testing.T) {
	for committed, want := range map[bool]string{true: "<nil>", false: `died (exit status 255): ""`} {
		process := startIdler(t, StandIn.Name, Identity{Sandbox: sandbox})
		if committed {
			process.Commit()
		}
		process.Close()
		if err := process.Wait(); fmt.Sprint(err) != want {
			t.Errorf("committed %v: got %v, want %s", committed, err, want)
		}
	}
}

func TestAFailedStartLeavesNoProcess(t *testing.T) {
	for want, c := range map[string]struct {
		refusal error
		files   Files
	}{"EOF": {refusal: io.EOF}, "csbx-standin may not have a log": {files: Files{Log: {os.Stderr}}}} {
		var pid int
		_, err := idlers[StandIn.Name].Start(Options{Adopt: func(adopted int) error { pid = adopted; return c.refusal }}, Identity{}, c.files)
		if fmt.Sprint(err) != want || !errors.Is(unix.Kill(pid, 0), unix.ESRCH) {
			t.Errorf("got %v, want %s, or process %d is still there", err, want, pid)
		}
	}
}

func TestNoHelperTakesRootForTheSandboxsUser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("confining a process takes root")
	}
	process, err := idlers[CopyFile.Name].Start(Options{}, Identity{}, nil)
	check(t, err)
	process.Close()
	if err := process.Wait(); !strings.Contains(fmt.Sprint(err), "the sandbox's user is root") {
		t.Errorf("got %v", err)
	}
}
