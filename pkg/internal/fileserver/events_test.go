package fileserver

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver/inotify"
)

const allEvents = changeEvents | unix.IN_MOVE_SELF

// until returns the events of each watch in order, up to the making of a name. The two
// halves of a move show their cookie, counted for each top directory. Repeats are left out.
func (w *watcher) until(last string) map[string][]string {
	check(w.t, w.file.SetReadDeadline(time.Now().Add(testDeadline)))
	byWatch, cookies := map[string][]string{}, map[string][]uint32{}
	for buffer := make([]byte, 64<<10); ; {
		n, err := w.file.Read(buffer)
		if err != nil {
			w.t.Fatalf("after %v: %v", byWatch, err)
		}
		for event := range inotify.Decode(buffer[:n]) {
			if event.Name == last {
				return byWatch
			}
			path := w.paths[event.Wd]
			top, _, _ := strings.Cut(path, "/")
			if event.Cookie != 0 && !slices.Contains(cookies[top], event.Cookie) {
				cookies[top] = append(cookies[top], event.Cookie)
			}
			line := fmt.Sprintf("%s:%#x:%d", event.Name, event.Mask, 1+slices.Index(cookies[top], event.Cookie))
			byWatch[path] = slices.Compact(append(byWatch[path], line))
		}
	}
}

// groupings returns each way to cut a script into runs of commands.
func groupings(script string) [][]string {
	first, rest, more := strings.Cut(script, "; ")
	if !more {
		return [][]string{{first}}
	}
	var all [][]string
	for _, runs := range groupings(rest) {
		all = append(all, append([]string{first}, runs...), append([]string{first + "; " + runs[0]}, runs[1:]...))
	}
	return all
}

// The server may read its events after any command, and the guest may look at the result
// before it has the events. No such order is left to chance: each has its own directory.
func TestWatchersGetTheHostsOwnEvents(t *testing.T) {
	var phases [5]string
	setUp, watched := "", []string{"."}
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
		for i, runs := range groupings(script) {
			dir := fmt.Sprint(name, " ", i)
			setUp += fmt.Sprintf("mkdir %[1]q; cd %[1]q; mkdir -p w/dir out unseen; : >w/file >w/dir/inner >out/file >unseen/file; cd ..\n", dir)
			watched = append(watched, dir+"/w", dir+"/w/dir", dir+"/w/file")
			for phase, run := range runs {
				phases[phase] += fmt.Sprintf("cd %q; %s; cd ..\n", dir, run)
			}
		}
	}
	for _, looksFirst := range []bool{false, true} {
		eachKind(t, "", func(t *testing.T, s *sandbox, host, guest string) {
			check(t, as(0, 0, nil, host, setUp))
			for _, path := range must(filepath.Glob(guest + "/*/out/file"))(t) {
				get(t, path)
			}
			inGuest, onHost := watchAll(t, guest, allEvents, watched...), watchAll(t, host, allEvents, watched...)
			awaitReplay(t, host, guest)
			whileStopped(t, s.agent, func() {
				for _, script := range phases {
					s.whileStopped(func() { check(t, as(0, 0, nil, host, script)) })
					open(t, guest, os.O_RDONLY) // The server reads its events before an open.
				}
				for _, dir := range must(filepath.Glob(host + "/*/w"))(t) {
					if looksFirst {
						snapshot(t, guest+strings.TrimPrefix(dir, host))
					}
				}
			})
			awaitReplay(t, host, guest)
			check(t, os.Mkdir(host+"/end", 0o755))
			want, got := onHost.until("end"), inGuest.until("end")
			for _, path := range watched[1:] {
				equal(t, fmt.Sprintf("%s (the guest looks first: %t)", path, looksFirst), fmt.Sprint(got[path]), fmt.Sprint(want[path]))
			}
			equal(t, "the tree", snapshot(t, guest), snapshot(t, host))
		})
	}
}

func TestAFileThatWasMovedOutOfReachIsNotTakenForRemoved(t *testing.T) {
	s, host := startSandbox(t, `"Descriptors":2,"CachedDescriptors":0`), folder(t)
	check(t, as(0, 0, nil, host, "mkdir unseen; touch file"))
	guest := s.share(Export{Source: host})
	inGuest := watchAll(t, guest, allEvents, "file", ".")
	check(t, errors.Join(os.Rename(host+"/file", host+"/unseen/file"), os.Mkdir(host+"/end", 0o755)))
	equal(t, "events", fmt.Sprint(inGuest.until("end")), "map[.:[file:0x40:1] file:[:0x800:0]]")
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
	for i := range rounds(12) {
		name, wakeOn := fmt.Sprint(i), []uint32{unix.IN_CLOSE_WRITE, unix.IN_MODIFY}[i%2]
		w := watch(t, guest, unix.IN_MODIFY|unix.IN_CLOSE_WRITE)
		check(t, os.WriteFile(host+"/"+name, program, 0o755))
		w.await(name, wakeOn)
		check(t, exec.Command(guest+"/"+name).Run())
		check(t, w.file.Close())
	}
}
