package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/mirror"
	"github.com/csbx/csbx/pkg/internal/standin"
	"github.com/csbx/csbx/pkg/internal/state"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

// idleStandIn is confined as a stand-in is, and says when.
var idleStandIn = helper.Register(helper.Policy{Name: "csbx-test-standin", Namespaces: helper.StandIn.Namespaces, Seccomp: helper.StandIn.Seccomp},
	func(self *helper.Self, _ struct{}) error {
		err := self.Confine(helper.Identity{Sandbox: 1 << 30})
		if err == nil {
			_, err = self.Link.Write([]byte{0})
			self.AwaitParentExit()
		}
		return err
	})

func TestMain(m *testing.M) {
	helper.Dispatch()
	m.Run()
}

// mirrored returns a container whose root has /file, with a bind of each name. root is its stand-in's.
func mirrored(t *testing.T, joined string, names ...string) (p *Pending, root string) {
	if err := unix.Access("/dev/fuse", unix.W_OK); err != nil || os.Geteuid() != 0 {
		t.Skip("a mirror takes root and /dev/fuse")
	}
	top, sources := t.TempDir(), t.TempDir()
	check(t, os.WriteFile(top+"/file", nil, 0o644))
	var mounts []mirror.Mount
	for _, name := range names {
		source := filepath.Join(sources, name)
		switch name {
		case "socket":
			check(t, os.WriteFile(top+"/"+name, nil, 0o644), unix.Mknod(source, unix.S_IFSOCK|0o666, 0))
		case "regular":
			check(t, os.WriteFile(top+"/"+name, nil, 0o644), os.WriteFile(source, nil, 0o644))
		default:
			check(t, os.Mkdir(top+"/"+name, 0o755), os.Mkdir(source, 0o755))
		}
		mounts = append(mounts, mirror.Mount{Destination: "/" + name, Source: &mirror.Source{Path: source}})
	}
	process, err := idleStandIn.Start(helper.Options{}, struct{}{}, nil)
	check(t, err)
	t.Cleanup(process.Kill)
	_, err = process.Link.Read(make([]byte, 1))
	check(t, err)
	p = &Pending{Member: add(t, state.Root(t.TempDir()), state.Container{ID: "c", Joined: joined, Status: specs.StateCreating}, nil), process: process}
	p.mirror, err = mirror.New(mirror.Source{Path: top}, mounts)
	check(t, err)
	t.Cleanup(p.closeMirror)
	return p, fmt.Sprintf("/proc/%d/root", process.PID())
}

func sharedAs(kind uint32, hidden ...string) fileserver.Shared {
	return fileserver.Shared{Mount: fileshare.Mount{Type: kind}, Hidden: hidden}
}

func expectLookup(t *testing.T, path string, want error) {
	t.Helper()
	if _, err := os.Stat(path); !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", path, err, want)
	}
}

func TestAMirrorWithholdsABindThatTheGuestDidNotGetWhole(t *testing.T) {
	p, root := mirrored(t, "", "directory", "regular", "socket", "hiding")
	p.mirrorRoot(sharedAs(unix.S_IFDIR))
	for i, bind := range []fileserver.Shared{sharedAs(unix.S_IFDIR), sharedAs(unix.S_IFREG), sharedAs(unix.S_IFSOCK), sharedAs(unix.S_IFDIR, "below")} {
		p.mirrorBind(i, bind)
	}
	check(t, p.showMirror(t.Context()))
	for name, want := range map[string]error{"file": nil, "directory": nil, "regular": nil, "socket": unix.ENOTCONN, "hiding": unix.ENOTCONN} {
		expectLookup(t, root+"/"+name, want)
	}
}

func TestARootWithAHiddenMountHasNoMirror(t *testing.T) {
	p, root := mirrored(t, "")
	p.mirrorRoot(sharedAs(unix.S_IFDIR, "below"))
	check(t, p.showMirror(t.Context()))
	expectLookup(t, root+"/file", unix.ENOENT)
}

// One that is not yet confined has a copy of the host's mounts, and no filter.
func TestAJoiningStandInGetsNoMirrorUntilItSaysThatItIsConfined(t *testing.T) {
	p, root := mirrored(t, "first")
	p.joiner = &standin.Pending{Process: p.process}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := p.showMirror(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	expectLookup(t, root+"/file", unix.ENOENT)
}
