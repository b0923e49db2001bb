package fileserver

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// trace is an inotify instance whose events are compared with another's.
type trace struct {
	t     *testing.T
	file  *os.File
	paths map[int32]string
}

func startTrace(t *testing.T, dir string, paths ...string) *trace {
	fd := must(unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK))(t)
	tr := &trace{t: t, file: os.NewFile(uintptr(fd), "inotify"), paths: map[int32]string{}}
	t.Cleanup(func() { _ = tr.file.Close() })
	for _, path := range paths {
		tr.paths[int32(must(unix.InotifyAddWatch(fd, dir+"/"+path, changeEvents|unix.IN_MOVE_SELF))(t))] = path
	}
	return tr
}

// until returns the events of each watch in order, up to the making of a name. The
// two halves of a move show their cookie, and repeats are left out.
func (tr *trace) until(last string) string {
	check(tr.t, tr.file.SetReadDeadline(time.Now().Add(testDeadline)))
	byWatch, cookies := map[string][]string{}, []uint32{0}
	for buffer := make([]byte, 64<<10); ; {
		n, err := tr.file.Read(buffer)
		if err != nil {
			tr.t.Fatalf("after %v: %v", byWatch, err)
		}
		for events := buffer[:n]; len(events) > 0; {
			event, rest, _ := fuse.Cut[unix.InotifyEvent](events)
			name, _, _ := bytes.Cut(rest[:event.Len], []byte{0})
			if events = rest[event.Len:]; string(name) == last {
				return fmt.Sprint(byWatch)
			}
			if !slices.Contains(cookies, event.Cookie) {
				cookies = append(cookies, event.Cookie)
			}
			path, line := tr.paths[event.Wd], fmt.Sprintf("%s:%#x:%d", name, event.Mask, slices.Index(cookies, event.Cookie))
			byWatch[path] = slices.Compact(append(byWatch[path], line))
		}
	}
}

func TestWatchersGetTheHostsOwnEvents(t *testing.T) {
	for name, script := range map[string]string{
		"a write":                 "echo more >>w/file",
		"a new program":           "cp /bin/true w/program; chmod 700 w/program",
		"a rename":                "mv w/file w/renamed",
		"an editor's save":        "echo new >w/tmp; mv w/tmp w/file",
		"a move between watches":  "mv w/file w/dir/file",
		"a move in and one out":   "mv out/file w/in; mv w/file out/gone",
		"a move from unseen":      "mv unseen/file w/in; mv w/file unseen/gone",
		"a directory's move":      "mv w/dir w/moved; echo text >w/moved/new",
		"a chain of moves":        "mv w/file w/a; mv w/a w/b; echo again >w/file; mv w/dir w/c; mv w/c w/dir",
		"a move and its reverse":  "mv w/file w/a; mv w/a w/file",
		"a file that is brief":    "echo text >w/brief; rm w/brief; mkdir w/brief; rmdir w/brief",
		"a removal and a remake":  "rm w/file; echo new >w/file",
		"links and special files": "ln -s file w/link; mkfifo w/fifo; ln w/file w/same",
		"a tree's removal":        "rm -r w/dir",
	} {
		// The guest may look at the result before it has the events, and the server
		// may read the first of them only after the last change.
		for _, timing := range []string{"prompt", "the guest looks first", "the server is late"} {
			t.Run(name+", "+timing, func(t *testing.T) {
				t.Parallel()
				eachKind(t, "", func(t *testing.T, s *sandbox, host, guest string) {
					check(t, as(0, 0, nil, host, "mkdir -p w/dir out unseen; touch w/file w/dir/inner out/file unseen/file"))
					watched := []string{"w", "w/dir", "w/file"}
					get(t, guest+"/out/file")
					inGuest, onHost := startTrace(t, guest, watched...), startTrace(t, host, watched...)
					awaitReplay(t, host, guest)

					check(t, unix.Kill(s.agent, unix.SIGSTOP))
					var err error
					change := func() { err = as(0, 0, nil, host, script) }
					if timing == "the server is late" {
						s.whileStopped(change)
					} else {
						change()
					}
					if timing != "prompt" {
						snapshot(t, guest+"/w")
					}
					check(t, unix.Kill(s.agent, unix.SIGCONT))
					check(t, err)
					awaitReplay(t, host, guest)
					check(t, os.Mkdir(host+"/w/end", 0o755))
					want := onHost.until("end")
					equal(t, "events", inGuest.until("end"), want)
					equal(t, "the tree", snapshot(t, guest), snapshot(t, host))
				})
			})
		}
	}
}

func TestAFileThatWasMovedOutOfReachIsNotTakenForRemoved(t *testing.T) {
	s, host := startSandbox(t, `"Descriptors":2,"CachedDescriptors":0`), folder(t)
	check(t, as(0, 0, nil, host, "mkdir unseen; touch file"))
	guest := s.share(Export{Source: host})
	inGuest := startTrace(t, guest, "file", ".")
	check(t, errors.Join(os.Rename(host+"/file", host+"/unseen/file"), os.Mkdir(host+"/end", 0o755)))
	equal(t, "events", inGuest.until("end"), "map[.:[file:0x40:1] file:[:0x800:0]]")
}

// awaitReplay returns when the guest has raised the events of all earlier changes.
func awaitReplay(t *testing.T, host, guest string) {
	w := watch(t, guest, unix.IN_CREATE)
	marker := must(os.MkdirTemp(host, ""))(t)
	w.await(strings.TrimPrefix(marker, host+"/"), unix.IN_CREATE)
}

func TestAProgramRunsWheneverItsWatcherWakes(t *testing.T) {
	_, host, guest := shared(t)
	program := []byte(get(t, "/bin/true"))
	for i := range map[bool]int{false: 12, true: 200}[stress] {
		name, wakeOn := fmt.Sprint(i), []uint32{unix.IN_CLOSE_WRITE, unix.IN_MODIFY}[i%2]
		w := watch(t, guest, unix.IN_MODIFY|unix.IN_CLOSE_WRITE)
		check(t, os.WriteFile(host+"/"+name, program, 0o755))
		w.await(name, wakeOn)
		check(t, exec.Command(guest+"/"+name).Run())
		check(t, w.file.Close())
	}
}
