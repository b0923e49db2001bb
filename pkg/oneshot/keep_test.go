package oneshot

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

func TestWhatIsKeptIsTheCallersAndGivesNoPrivilege(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("it gives files away, which takes root")
	}
	defer unix.Umask(unix.Umask(0))
	const all = fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky | 0o777
	dir, stream := t.TempDir()+"/new/kept", new(bytes.Buffer)
	folder, rules, err := openKeepDir(dir, specs.User{UID: 1234, GID: 5678}, 1<<20)
	if err != nil {
		t.Fatal(err)
	}
	k := transfer.NewReceiver(folder, rules)
	defer k.Close()
	for _, change := range []protocol.Change{
		{Path: []byte("f"), Mode: all}, {Path: []byte("d"), Mode: fs.ModeDir | all},
		{Path: []byte("l"), Mode: fs.ModeSymlink, Target: []byte("/etc")}, {End: &protocol.Error{}},
	} {
		err = errors.Join(err, protocol.Write(stream, change))
	}
	if err := errors.Join(err, k.Receive(stream)); err != nil || k.LeftOut().Special != `"l"` {
		t.Fatalf("left out %s, and got %v", k.LeftOut().Special, err)
	}
	for name, mode := range map[string]fs.FileMode{"..": fs.ModeDir | 0o755, ".": fs.ModeDir | 0o755, "d": fs.ModeDir | 0o755, "f": 0o755} {
		info, err := os.Lstat(filepath.Join(dir, name))
		if err != nil {
			t.Fatal(err)
		}
		if stat := info.Sys().(*syscall.Stat_t); info.Mode() != mode || stat.Uid != 1234 || stat.Gid != 5678 {
			t.Errorf("%s: %v %d:%d", name, info.Mode(), stat.Uid, stat.Gid)
		}
	}
}

func TestNothingIsKeptInsideARepositorysMetadata(t *testing.T) {
	top, me := t.TempDir(), specs.User{UID: uint32(os.Getuid()), GID: uint32(os.Getgid())}
	if err := os.Mkdir(top+"/.git", 0o755); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]transfer.Standing{"": transfer.Working, "/new": transfer.Outside, "/.git/hooks": transfer.Metadata} {
		dir, rules, err := openKeepDir(top+path, me, 1<<20)
		if (err != nil) != (want == transfer.Metadata) || err == nil && *rules.SpareRepositories != want {
			t.Errorf("%q: got %+v, %v", path, rules, err)
		}
		dir.Close()
	}
	if _, err := os.Stat(top + "/.git/hooks"); err == nil {
		t.Error("a directory was made in .git")
	}
}
