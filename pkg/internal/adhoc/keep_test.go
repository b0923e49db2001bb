package adhoc

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func message(change protocol.Change) string {
	var out strings.Builder
	_ = protocol.Write(&out, change) // A builder takes anything.
	return out.String()
}

func file(path, content string) string {
	return message(protocol.Change{Path: []byte(path), Mode: 0o644, Size: int64(len(content))}) + content
}

func folder(path string) string {
	return message(protocol.Change{Path: []byte(path), Mode: fs.ModeDir | 0o755})
}

func link(path, target string) string {
	return message(protocol.Change{Path: []byte(path), Mode: fs.ModeSymlink, Target: []byte(target)})
}

var end = message(protocol.Change{End: &protocol.Error{}})

// listing describes all below dir, on one line.
func listing(t testing.TB, dir string) string {
	var words []string
	check(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		name := strings.TrimPrefix(path, dir+"/")
		switch {
		case err != nil || path == dir:
		case entry.IsDir():
			words = append(words, name+"/")
		case entry.Type() == fs.ModeSymlink:
			target, _ := os.Readlink(path)
			words = append(words, name+"->"+target)
		default:
			content, _ := os.ReadFile(path)
			words = append(words, fmt.Sprintf("%s=%.8s", name, content))
		}
		return err
	}))
	return strings.Join(words, " ")
}

// receive keeps a stream in a folder that has a link to its neighbour, and a
// second name of a file there. The neighbour must not change.
func receive(t testing.TB, stream string) (made string, k *Keeper, err error) {
	top := t.TempDir()
	dir, other := top+"/kept", top+"/other"
	check(t, errors.Join(
		os.Mkdir(dir, 0o755), os.Mkdir(other, 0o755), os.WriteFile(other+"/f", []byte("old"), 0o644),
		os.Symlink("../other", dir+"/way"), os.Link(other+"/f", dir+"/twin"),
	))
	k, err = NewKeeper(dir, specs.User{UID: uint32(os.Getuid()), GID: uint32(os.Getgid())}, 4*blockSize)
	check(t, err)
	defer k.Close()
	err = k.Receive(strings.NewReader(stream))
	made = strings.TrimSpace(strings.NewReplacer(" twin=old", "", " way->../other", "").Replace(" " + listing(t, dir)))
	check(t, os.RemoveAll(dir))
	if outside := listing(t, top); outside != "other/ other/f=old" {
		t.Errorf("outside of the folder there is %s", outside)
	}
	return made, k, err
}

var keepCases = map[string]struct{ stream, made, leftOut, fault string }{
	"a tree":              {stream: folder("d") + file("d/\xff\n", "x") + link("d/l", "./../e") + file("e", "") + end, made: "d/ d/l->../e d/\xff\n=x e="},
	"a second name":       {stream: file("twin", "new") + end, made: "twin=new"},
	"a link, replaced":    {stream: file("way", "new") + end, made: "way=new"},
	"upwards":             {stream: file("../other/f", "new") + end, fault: "not a name"},
	"the parent":          {stream: folder("..") + end, fault: "not a name"},
	"absolute":            {stream: file("/dev/null/f", "new") + end, fault: "not a name"},
	"no name":             {stream: file("", "new") + end, fault: "not a name"},
	"through a link":      {stream: file("way/f", "new") + end, fault: "is a link"},
	"a link for a folder": {stream: folder("way") + end, fault: "file exists"},
	"through its own":     {stream: link("l", ".") + link("l/up", "..") + end, made: "l->.", fault: "is a link"},
	"a climbing target":   {stream: link("l", ".") + link("up", "l/..") + end, made: "l->. up->."},
	"links that lead out": {stream: link("a", "/etc") + link("b\x1b", "../other") + link("c", "d/../..") + end, leftOut: `"a", "b\x1b", "c"`},
	"a device":            {stream: message(protocol.Change{Path: []byte("d"), Mode: fs.ModeDevice | 0o666}) + end, leftOut: `"d"`},
	"a file on a folder":  {stream: folder("d") + file("d", "x") + end, made: "d/", fault: "is a directory"},
	"at the limit":        {stream: file("f", strings.Repeat("x", 4*blockSize)) + end, made: "f=xxxxxxxx"},
	"over the limit":      {stream: file("f", strings.Repeat("x", 4*blockSize+1)) + end, fault: "over the limit"},
	"too many":            {stream: strings.Repeat(folder("d"), 5) + end, made: "d/", fault: "over the limit"},
	"the greatest size":   {stream: message(protocol.Change{Path: []byte("f"), Size: math.MaxInt64}), fault: "over the limit"},
	"a negative size":     {stream: message(protocol.Change{Path: []byte("f"), Size: -1 << 40}) + end, fault: "negative"},
	"half a file":         {stream: strings.TrimSuffix(file("twin", "new"), "w"), fault: "ended before"},
	"no end":              {stream: file("f", "x"), made: "f=x", fault: "ended before"},
	"the guest's failure": {stream: message(protocol.Change{End: &protocol.Error{Message: "bad\x1b"}}), fault: `bad\x1b`},
}

func TestKeeperStaysInItsFolder(t *testing.T) {
	for name, c := range keepCases {
		t.Run(name, func(t *testing.T) {
			made, k, err := receive(t, c.stream)
			if made != c.made || k.LeftOut() != c.leftOut || (err == nil) != (c.fault == "") || !strings.Contains(fmt.Sprint(err), c.fault) {
				t.Errorf("made %q, left out %s, and got %v", made, k.LeftOut(), err)
			}
		})
	}
}

func FuzzKeeper(f *testing.F) {
	for _, c := range keepCases {
		f.Add(c.stream)
	}
	f.Fuzz(func(t *testing.T, stream string) {
		if _, _, err := receive(t, stream); err != nil && strings.ContainsRune(err.Error(), '\x1b') {
			t.Errorf("the guest's bytes are in %q", err)
		}
	})
}

func TestWhatIsKeptIsTheCallersAndGivesNoPrivilege(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("it gives files away and mounts, which takes root")
	}
	defer unix.Umask(unix.Umask(0))
	dir, modified := t.TempDir()+"/new/kept", time.Unix(1e9, 5)
	k, err := NewKeeper(dir, specs.User{UID: 1234, GID: 5678}, 1<<20)
	check(t, err)
	defer k.Close()
	all := fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky | 0o7777
	check(t, k.Receive(bytes.NewBufferString(
		message(protocol.Change{Path: []byte("f"), Mode: all, ModTime: modified})+message(protocol.Change{Path: []byte("d"), Mode: fs.ModeDir | all})+end)))
	for name, mode := range map[string]fs.FileMode{"..": fs.ModeDir | 0o755, ".": fs.ModeDir | 0o755, "d": fs.ModeDir | 0o755, "f": 0o755} {
		info, err := os.Lstat(filepath.Join(dir, name))
		check(t, err)
		if stat := info.Sys().(*syscall.Stat_t); info.Mode() != mode || stat.Uid != 1234 || stat.Gid != 5678 || name == "f" && !info.ModTime().Equal(modified) {
			t.Errorf("%s: %v %d:%d %v", name, info.Mode(), stat.Uid, stat.Gid, info.ModTime())
		}
	}

	runtime.LockOSThread() // The thread ends with the test, and its mounts with it.
	check(t, unix.Unshare(unix.CLONE_NEWNS))
	check(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""))
	check(t, unix.Mount("below", dir+"/d", "tmpfs", 0, ""))
	defer func() { check(t, unix.Unmount(dir+"/d", 0)) }()
	k, err = NewKeeper(dir, specs.User{}, 1<<20)
	check(t, err)
	defer k.Close()
	if err := k.Receive(bytes.NewBufferString(file("d/f", "x") + end)); !errors.Is(err, unix.EXDEV) {
		t.Errorf("into a mount: %v", err)
	}
}
