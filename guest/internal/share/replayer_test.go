package share

import (
	"maps"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

func TestWatchesAreReadByDevice(t *testing.T) {
	found := watches{}
	found.read(strings.NewReader(`pos:	0
ino:	1061
inotify wd:3 ino:1f sdev:2a mask:2 ignored_mask:0 fhandle-bytes:c fhandle-type:81 f_handle:00
inotify wd:2 ino:1f sdev:2a mask:100 ignored_mask:0
inotify wd:1 ino:20 sdev:2b mask:fff ignored_mask:0
`), 0x2a)
	if want := (watches{0x1f: unix.IN_MODIFY | unix.IN_CREATE}); !maps.Equal(found, want) {
		t.Errorf("got %#x, want %#x", found, want)
	}
}

func TestOnlyWhatIsAwaitedIsRaised(t *testing.T) {
	const folder, file, saved = 1, 2, unix.IN_MODIFY | unix.IN_CLOSE_WRITE
	for name, c := range map[string]struct {
		watched            watches
		mode, events, want uint32
	}{
		"another folder":         {watches{9: saved}, unix.S_IFREG, saved, 0},
		"the folder":             {watches{folder: saved}, unix.S_IFREG, saved | unix.IN_CREATE, saved},
		"the end of the file":    {watches{file: unix.IN_ATTRIB}, unix.S_IFREG, unix.IN_DELETE, unix.IN_DELETE},
		"a program":              {watches{folder: saved}, unix.S_IFREG | 0o755, saved, saved},
		"a FIFO is never opened": {watches{folder: saved}, unix.S_IFIFO, unix.IN_CLOSE_WRITE, 0},
	} {
		if got := toRaise(fileshare.Change{Dir: folder, Inode: file, Mode: c.mode, Events: c.events}, c.watched); got != c.want {
			t.Errorf("%s: got %#x, want %#x", name, got, c.want)
		}
	}
}
