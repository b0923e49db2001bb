package security

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

const (
	copier role = `^csbx-copy`
	writer role = `^csbx-copy\S* (content|directory)`
)

// hugeFile takes far longer to copy than a test takes to interrupt that.
const hugeFile = "truncate -s $((900<<20)) "

// stopMidway suspends a call when a part of the huge file is written, in one of dirs.
func (c *background) stopMidway(t *testing.T, dirs ...string) {
	t.Helper()
	c.await(t, "the middle of the copy", func() bool {
		written, _ := strconv.Atoi(statusOf(proc(lookFor(writer), "io"))["wchar"])
		return written > 1<<20 || slices.ContainsFunc(dirs, func(dir string) bool {
			return slices.ContainsFunc(drafts(dir), func(name string) bool {
				info, err := os.Stat(filepath.Join(dir, name))
				return err == nil && info.Size() > 1<<20
			})
		})
	})
	fixture.Check(t, unix.Kill(c.pid, unix.SIGSTOP))
}

// expectConfinedCopier inspects the helper of a suspended copy, whose root holds only these.
func expectConfinedCopier(t *testing.T, root ...string) {
	t.Helper()
	pid := lookFor(writer)
	if pid == 0 {
		t.Error("no helper decodes the stream")
		return
	}
	c := confinement{role: copier, namespaces: []string{"pid", "net", "ipc", "uts"}, root: append([]string{}, root...)}
	c.checkThreads(t, pid)
	c.checkView(t, pid)
}

func (c *background) killAndExpectNoFile(t *testing.T, dir string) {
	t.Helper()
	fixture.Check(t, unix.Kill(c.pid, unix.SIGKILL))
	c.wait()
	fixture.Eventually(t, "the helper has ended", func() bool { return lookFor(copier) == 0 })
	fixture.Expect(t, "what it left", fixture.OnHost(t, "find", dir, "-type", "f", "!", "-name", "beside"), "")
}

// asStranger has the copies belong to an id that is no one's, as a sandbox's is.
var asStranger = []string{"SUDO_UID=2000000000", "SUDO_GID=2000000000"}

func TestCopiesAreConfinedAndLeaveNothing(t *testing.T) {
	b := shell(t, "mkdir /d; "+hugeFile+"/d/huge; echo up; "+idle)
	b.Env = append(b.Env, asStranger...)
	volume := b.Volume("/vol")
	b.Start().AwaitOutput("up")
	for _, source := range []string{"/d/huge", "/d"} {
		dir := t.TempDir()
		fixture.WriteFile(t, dir+"/beside", "", 0o644)
		cp := inBackground(t, b, "cp", b.ID+":"+source, dir)
		cp.stopMidway(t, dir, dir+"/d")
		expectConfinedCopier(t, drafts(dir+"/d")...)
		cp.killAndExpectNoFile(t, dir)
	}

	cp := inBackground(t, b, "cp", b.Rootfs+"/d/huge", b.ID+":/vol")
	cp.stopMidway(t, volume)
	fixture.Check(t, unix.Kill(cp.pid, unix.SIGKILL))
	cp.wait()
	fixture.Eventually(t, "the guest has removed its draft", func() bool { return len(drafts(volume)) == 0 })
	fixture.Expect(t, "what it left", b.Output("ls -A /vol"), "")
}

// drafts returns the files that are being written, on a file system where they need a name.
func drafts(dir string) (names []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".csbx-") {
			names = append(names, entry.Name())
		}
	}
	return names
}

func TestKeepIsConfinedAndLeavesNothing(t *testing.T) {
	b := shell(t, idle)
	b.Env = append(b.Env, asStranger...)
	out := filepath.Join(t.TempDir(), "out")
	do := inBackground(t, b, "do", "--name", b.ID, "--user", "0", "--keep", out, "--", "sh", "-c", hugeFile+"huge")
	do.stopMidway(t, out)
	expectConfinedCopier(t, drafts(out)...)
	do.killAndExpectNoFile(t, out)
	fixture.Eventually(t, "the sandbox is deleted", func() bool { return len(descendants()) == 0 })
}
