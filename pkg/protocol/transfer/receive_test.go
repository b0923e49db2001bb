package transfer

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

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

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

func receiverFor(t testing.TB, path string, rules Rules) *Receiver {
	dir, err := os.Open(path)
	check(t, err)
	r := NewReceiver(dir, rules)
	t.Cleanup(r.Close)
	return r
}

// receive keeps a stream in a folder that has a link to its neighbour, and a
// second name of a file there. The neighbour must not change.
func receive(t testing.TB, stream string) (made string, k *Receiver, err error) {
	top := t.TempDir()
	dir, other := top+"/kept", top+"/other"
	check(t, errors.Join(
		os.Mkdir(dir, 0o755), os.Mkdir(other, 0o755), os.WriteFile(other+"/f", []byte("old"), 0o644),
		os.Symlink("../other", dir+"/way"), os.Link(other+"/f", dir+"/twin"),
	))
	k = receiverFor(t, dir, Rules{UID: os.Getuid(), GID: os.Getgid(), Limit: 4 * blockSize})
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

func TestAReceiverStaysInItsFolder(t *testing.T) {
	for name, c := range keepCases {
		t.Run(name, func(t *testing.T) {
			made, k, err := receive(t, c.stream)
			if made != c.made || k.LeftOut().Special != c.leftOut || (err == nil) != (c.fault == "") || !strings.Contains(fmt.Sprint(err), c.fault) {
				t.Errorf("made %q, left out %s, and got %v", made, k.LeftOut().Special, err)
			}
		})
	}
}

func FuzzReceiver(f *testing.F) {
	for _, c := range keepCases {
		f.Add(c.stream)
	}
	f.Fuzz(func(t *testing.T, stream string) {
		if _, _, err := receive(t, stream); err != nil && strings.ContainsRune(err.Error(), '\x1b') {
			t.Errorf("the guest's bytes are in %q", err)
		}
	})
}

func TestOnlyTheHostIsTrustedWithPrivilegeAndMounts(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("it gives files away and mounts, which takes root")
	}
	defer unix.Umask(unix.Umask(0))
	runtime.LockOSThread() // The thread ends with the test, and its mounts with it.
	check(t, unix.Unshare(unix.CLONE_NEWNS))
	check(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""))

	const all = fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky | 0o777
	modified := time.Unix(1e9, 5)
	for fidelity, mode := range map[Fidelity]fs.FileMode{Inert: 0o755, Faithful: fs.ModeSticky | 0o777, Trusting: all} {
		dir := t.TempDir()
		k := receiverFor(t, dir, Rules{Fidelity: fidelity, UID: 1234, GID: 5678})
		check(t, k.Receive(bytes.NewBufferString(
			message(protocol.Change{Path: []byte("d"), Mode: fs.ModeDir | all, ModTime: modified})+
				message(protocol.Change{Path: []byte("d/f"), Mode: all, ModTime: modified})+end)))
		for _, name := range []string{"d", "d/f"} {
			info, err := os.Lstat(filepath.Join(dir, name))
			check(t, err)
			stat, dated := info.Sys().(*syscall.Stat_t), fidelity != Inert || !info.IsDir()
			if info.Mode()&all != mode || stat.Uid != 1234 || stat.Gid != 5678 || info.ModTime().Equal(modified) != dated {
				t.Errorf("fidelity %d, %s: %v %d:%d %v", fidelity, name, info.Mode(), stat.Uid, stat.Gid, info.ModTime())
			}
		}

		check(t, unix.Mount("below", dir+"/d", "tmpfs", 0, "size=64k"))
		if err := k.Receive(bytes.NewBufferString(file("d/f", "x") + end)); errors.Is(err, unix.EXDEV) == (fidelity == Trusting) {
			t.Errorf("fidelity %d, into a mount: %v", fidelity, err)
		}
		small := receiverFor(t, dir+"/d", Rules{Fidelity: fidelity})
		if err := small.Receive(bytes.NewBufferString(file("big", strings.Repeat("x", 33<<10)) + end)); (err == nil) != (fidelity == Trusting) {
			t.Errorf("fidelity %d, over half of the disk: %v", fidelity, err)
		}
		check(t, unix.Unmount(dir+"/d", unix.MNT_DETACH))
	}
}
