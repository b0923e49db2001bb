package mirror

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/thread"
	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

// confined takes each policy that gets a mirror. Then it tries the paths that it is
// sent, and answers with the calls that its filter let through.
var confined = map[string]helper.Program[struct{}]{}

func TestMain(m *testing.M) {
	for _, policy := range []helper.Policy{helper.Monitor, helper.StandIn} {
		confined[policy.Name] = helper.Register(helper.Policy{
			Name: policy.Name, Namespaces: policy.Namespaces, Capabilities: policy.Capabilities, Seccomp: policy.Seccomp,
		}, tryPath)
	}
	helper.Dispatch()
	m.Run()
}

func tryPath(self *helper.Self, _ struct{}) error {
	if err := self.Confine(helper.Identity{Sandbox: 1 << 30}); err != nil {
		return err
	}
	for {
		const path = "/file"
		second := func(_ int, err error) error { return err }
		var passed []string
		for call, err := range map[string]error{
			"openat": second(unix.Open(path, unix.O_RDONLY, 0)), "openat2": second(unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{})),
			"statx": unix.Statx(unix.AT_FDCWD, path, 0, 0, &unix.Statx_t{}), "stat": unix.Stat(path, &unix.Stat_t{}),
			"readlink": second(unix.Readlink(path, make([]byte, 1))), "truncate": unix.Truncate(path, 0),
			"unlink": unix.Unlink(path), "mkdir": unix.Mkdir(path, 0), "rename": unix.Rename(path, path),
			"socket": second(unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)),
		} {
			if !errors.Is(err, unix.ENOSYS) {
				passed = append(passed, call)
			}
		}
		if err := helper.Send(self.Link, passed); err != nil {
			return err
		}
		if _, err := self.Link.Read(make([]byte, 1)); err != nil {
			return err
		}
	}
}

// rig is a confined process, and a directory with the sources root and volume.
type rig struct {
	*helper.Process
	t   *testing.T
	dir string
}

func newRig(t *testing.T, policy helper.Policy) *rig {
	if err := unix.Access("/dev/fuse", unix.W_OK); err != nil || os.Geteuid() != 0 {
		t.Skip("a mirror takes root and /dev/fuse")
	}
	r := &rig{t: t, dir: t.TempDir()}
	for _, file := range []string{"root/file", "root/masked", "root/rw/under", "root/ro/under", "root/tmp/under", "root/proc/under", "volume/file"} {
		path := filepath.Join(r.dir, file)
		check(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(file), 0o666))
	}
	var err error
	r.Process, err = confined[policy.Name].Start(helper.Options{}, struct{}{}, nil)
	check(t, err)
	t.Cleanup(r.Kill)
	r.passedCalls()
	return r
}

func (r *rig) passedCalls() []string {
	passed, _, err := helper.Receive[[]string](r.Link, 1024)
	check(r.t, err)
	return passed
}

func (r *rig) volume(readOnly bool) *Source {
	return &Source{Path: r.dir + "/volume", ReadOnly: readOnly}
}

func (r *rig) show(mounts ...Mount) error {
	m, err := New(Source{Path: r.dir + "/root"}, mounts)
	check(r.t, err)
	defer m.Close()
	return m.Show(r.PID())
}

// look runs use as nerdctl would, and as Podman would.
func (r *rig) look(use func(root string)) {
	use(fmt.Sprintf("/proc/%d/root", r.PID()))
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", r.PID()))
	check(r.t, err)
	defer namespace.Close()
	check(r.t, thread.Dispose(func() error {
		err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS))
		if err == nil {
			use("")
		}
		return err
	}))
}

func TestAMirrorShowsWhatTheHostHasAndFailsForTheRest(t *testing.T) {
	for _, policy := range []helper.Policy{helper.Monitor, helper.StandIn} {
		r := newRig(t, policy)
		check(t, os.Symlink("/../../rw", r.dir+"/root/link"), os.Symlink("/etc", r.dir+"/root/out"))
		began := time.Now()
		check(t, r.show(
			Mount{Destination: "/proc"}, Mount{Destination: "/tmp"}, Mount{Destination: "/tmp/below", Source: r.volume(false)},
			Mount{Destination: "/link", Source: r.volume(false)}, Mount{Destination: "/ro", Source: r.volume(true)},
			Mount{Destination: "/masked", Optional: true}, Mount{Destination: "/missing", Optional: true}))
		t.Log("it took", time.Since(began))
		r.look(func(root string) {
			var linked, out any = "volume/file", unix.ENOENT
			if root != "" {
				linked, out = unix.ELOOP, unix.ELOOP
			}
			for path, want := range map[string]any{
				"/file": "root/file", "/rw/file": "volume/file", "/ro/file": "volume/file", "/rw/under": unix.ENOENT,
				"/tmp": errCovered, "/tmp/under": errCovered, "/tmp/below/file": errCovered, "/proc": errCovered, "/masked": errCovered,
				"/link/file": linked, "/out/passwd": out,
			} {
				content, err := os.ReadFile(root + path)
				if got := string(content); got != want && errors.Unwrap(err) != want { //nolint:errorlint // It is an errno or a text.
					t.Errorf("%s: got %q and %v, want %v", root+path, got, err, want)
				}
			}
			for path, want := range map[string]error{"/new": nil, "/rw/new": nil, "/ro/new": unix.EROFS, "/tmp/new": errCovered} {
				if err := os.WriteFile(root+path, nil, 0o644); !errors.Is(err, want) {
					t.Errorf("write %s: got %v, want %v", root+path, err, want)
				}
			}
		})
		mounts, err := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", r.PID()))
		if check(t, err); strings.Count(string(mounts), "\n") != 2*6 || strings.Count(string(mounts), "nosuid,nodev,noexec") != 2*6 {
			t.Errorf("it has the mounts %s", mounts)
		}
		_, err = r.Link.Write([]byte{0})
		if check(t, err); len(r.passedCalls()) > 0 {
			t.Errorf("%s can use a path", policy.Name)
		}
	}
}

func TestAFailureLeavesTheRootEmpty(t *testing.T) {
	for _, target := range []string{"/", "/missing", "the host's"} {
		r := newRig(t, helper.StandIn)
		if target == "the host's" {
			target = r.dir + "/volume"
		}
		check(t, os.Symlink(target, r.dir+"/root/link"))
		if err := r.show(Mount{Destination: "/ro"}, Mount{Destination: "/link", Source: r.volume(false)}); err == nil || errors.Is(err, ErrHalfShown) {
			t.Errorf("a link to %s: got %v", target, err)
		}
		r.look(func(root string) {
			if entries, err := os.ReadDir(root + "/"); len(entries) > 0 || err != nil {
				t.Errorf("a link to %s: %s/ holds %v (%v)", target, root, entries, err)
			}
		})
	}
}

func TestNoMountReachesTheHost(t *testing.T) {
	r := newRig(t, helper.StandIn)
	check(t, thread.Dispose(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""), unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "")); err != nil {
			return err
		}
		m, err := New(Source{Path: r.dir + "/root"}, []Mount{{Destination: "/tmp"}})
		if err != nil {
			return err
		}
		defer m.Close()
		return errors.Join(m.Show(r.PID()), unix.Access(r.dir+"/root/tmp/under", unix.F_OK))
	}))
}
