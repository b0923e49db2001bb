package transfer

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// makeTree is the reverse of listing.
func makeTree(t testing.TB, words string) string {
	dir := t.TempDir()
	for word := range strings.FieldsSeq(words) {
		if name, target, ok := strings.Cut(word, "->"); ok {
			check(t, os.Symlink(target, dir+"/"+name))
		} else if name, content, ok := strings.Cut(word, "="); ok {
			check(t, os.WriteFile(dir+"/"+name, []byte(content), 0o644))
		} else {
			check(t, os.Mkdir(dir+"/"+word, 0o755))
		}
	}
	return dir
}

func inside(t testing.TB, path string) Root {
	dir, err := os.Open(path)
	check(t, err)
	t.Cleanup(func() { dir.Close() })
	return Inside(dir)
}

var faithful = Rules{Fidelity: Faithful, UID: os.Getuid(), GID: os.Getgid(), Limit: 16 * blockSize}

func wantFault(t *testing.T, err error, fault string) {
	t.Helper()
	if (err == nil) != (fault == "") || !strings.Contains(fmt.Sprint(err), fault) {
		t.Errorf("got the error %v, want %q", err, fault)
	}
}

func TestCopiesGoWhereDockersDo(t *testing.T) {
	from := makeTree(t, "d/ d/a=1 f=2 dl->/d fl->/f up->../../../f out->/etc/passwd loop->loop odd/")
	check(t, unix.Mkfifo(from+"/odd/fifo", 0o600))
	for _, c := range []struct {
		source, dest, before, after, fault, leftOut string
		follow                                      bool
	}{
		{source: "/f", dest: "new", after: "new=2"},
		{source: "f", dest: "old", before: "old=0", after: "old=2"},
		{source: "/f", dest: "in", before: "in/", after: "in/ in/f=2"},
		{source: "/f", dest: "new/", fault: "not a directory that exists"},
		{source: "/f", dest: "no/new", fault: "no such file"},
		{source: "/f/", dest: "new", fault: "not a directory"},
		{source: "/d", dest: "new", after: "new/ new/a=1"},
		{source: "/d", dest: "new/", after: "new/ new/a=1"},
		{source: "/d/.", dest: "new", after: "new/ new/a=1"},
		{source: "/d/", dest: "in", before: "in/", after: "in/ in/d/ in/d/a=1"},
		{source: "/d/.", dest: "in", before: "in/ in/b=0", after: "in/ in/a=1 in/b=0"},
		{source: "/d", dest: "old", before: "old=0", after: "old=0", fault: "cannot be copied onto"},
		{source: "/none", dest: "new", fault: "no such file"},
		{source: "/fl", dest: ".", after: "fl->/f"},
		{source: "/fl", dest: ".", follow: true, after: "fl=2"},
		{source: "/dl/", dest: ".", after: "dl/ dl/a=1"},
		{source: "/dl/a", dest: ".", after: "a=1"},
		{source: "/up", dest: ".", follow: true, after: "up=2"},
		{source: "../../f", dest: ".", after: "f=2"},
		{source: "/out", dest: ".", follow: true, fault: "no such file"},
		{source: "/loop", dest: ".", follow: true, fault: "too many levels"},
		{source: "/odd/fifo", dest: ".", fault: "a FIFO"},
		{source: "/odd", dest: ".", after: "odd/", leftOut: `"odd/fifo"`},
		{source: "/f", dest: "l", before: "in/ l->/../in", after: "in/ in/f=2 l->/../in"},
		{source: "/f", dest: "in/l", before: "in/ in/l->../../new", after: "in/ in/l->../../new new=2"},
		{source: "/f", dest: "l", before: "l->l", after: "l->l", fault: "too many levels"},
	} {
		t.Run(c.source+" to "+c.dest, func(t *testing.T) {
			to, stream := makeTree(t, c.before), new(bytes.Buffer)
			_ = inside(t, from).Send(stream, c.source, c.follow) // The receiver is told.
			leftOut, err := inside(t, to).Receive(stream, c.dest, NameOf(c.source), faithful)
			wantFault(t, err, c.fault)
			if after := listing(t, to); after != c.after || leftOut != c.leftOut {
				t.Errorf("got %q, and left out %s", after, leftOut)
			}
		})
	}
}

// The destination is beside a file and a folder that must not change.
const neighbours = "home/ home/beside=old home/in/ home/way->../other other/ other/f=old"

var hostileCopies = map[string]struct{ stream, dest, made, fault string }{
	"another name":          {stream: file("beside", "new") + end, dest: "new", fault: "not asked for"},
	"a sibling":             {stream: folder(".") + file("../beside", "new") + end, dest: "new", made: "home/new/", fault: "not a name"},
	"a second top":          {stream: folder(".") + link(".", "../other") + end, dest: "new", made: "home/new/", fault: "not a name"},
	"a file, and more":      {stream: file(".", "x") + file("beside", "new") + end, dest: "new", made: "home/new=x", fault: "directory is missing"},
	"through the top":       {stream: link(".", "../other") + file("f", "new") + end, dest: "new", made: "home/new->../other", fault: "is a link"},
	"through a link in it":  {stream: folder(".") + link("l", "../../other") + file("l/f", "new") + end, dest: "new", made: "home/new/ home/new/l->../../other", fault: "is a link"},
	"a link, as a folder":   {stream: folder(".") + link("l", "..") + folder("l") + end, dest: "new", made: "home/new/ home/new/l->..", fault: "file exists"},
	"in a folder":           {stream: folder(".") + file("f", "x") + end, dest: "in", made: "home/in/name/ home/in/name/f=x"},
	"an earlier copy's way": {stream: file(".", "new") + end, dest: "way", fault: "is a link"},
	"nothing":               {stream: end, dest: "new", fault: "not asked for"},
	"half a file":           {stream: strings.TrimSuffix(file(".", "new"), "w"), dest: "beside", fault: "ended before"},
	"without end":           {stream: folder(".") + strings.Repeat(folder("d"), 16), dest: "new", made: "home/new/ home/new/d/", fault: "over the limit"},
}

// receiveBeside returns what was made.
func receiveBeside(t testing.TB, stream, dest string) (string, error) {
	top := makeTree(t, neighbours)
	_, err := Root{}.Receive(strings.NewReader(stream), top+"/home/"+dest, "name", faithful)
	made := " " + listing(t, top) + " "
	for word := range strings.FieldsSeq(neighbours) {
		if !strings.Contains(made, " "+word+" ") {
			t.Errorf("%s has changed:%s", word, made)
		}
		made = strings.Replace(made, " "+word+" ", " ", 1)
	}
	check(t, os.RemoveAll(top+"/home/new"))
	check(t, os.RemoveAll(top+"/home/in/name"))
	if rest := listing(t, top); rest != neighbours {
		t.Errorf("outside of the destination there is %s", rest)
	}
	return strings.TrimSpace(made), err
}

func TestAHostileSenderWritesOnlyAtTheDestination(t *testing.T) {
	for name, c := range hostileCopies {
		t.Run(name, func(t *testing.T) {
			made, err := receiveBeside(t, c.stream, c.dest)
			if wantFault(t, err, c.fault); made != c.made {
				t.Errorf("made %q", made)
			}
		})
	}
}

func FuzzCopy(f *testing.F) {
	for _, c := range hostileCopies {
		f.Add(c.stream)
	}
	f.Fuzz(func(t *testing.T, stream string) {
		if _, err := receiveBeside(t, stream, "new"); err != nil && strings.ContainsRune(err.Error(), '\x1b') {
			t.Errorf("the guest's bytes are in %q", err)
		}
	})
}

func TestACopyReplacesNeitherAFIFONorTheFolderItself(t *testing.T) {
	dir := t.TempDir()
	check(t, unix.Mkfifo(dir+"/fifo", 0o600))
	_, err := Root{}.Receive(strings.NewReader(file(".", "x")+end), dir+"/fifo", "name", faithful)
	wantFault(t, err, "a FIFO")
	_, err = Root{}.Receive(strings.NewReader(file(".", "x")+end), dir, ".", faithful)
	wantFault(t, err, "not asked for")
}

// shrinker empties a file when the first of its bytes come.
type shrinker struct {
	io.Writer
	path string
}

func (s shrinker) Write(data []byte) (int, error) {
	n, err := s.Writer.Write(data)
	return n, errors.Join(err, os.Truncate(s.path, 0))
}

func TestAFileThatShrinksIsNotCopied(t *testing.T) {
	from, to, stream := makeTree(t, "f="+strings.Repeat("x", 4*bufferSize)), makeTree(t, "f=old"), new(bytes.Buffer)
	wantFault(t, Root{}.Send(shrinker{stream, from + "/f"}, from+"/f", false), "shrank")
	_, err := Root{}.Receive(stream, to, "f", Rules{})
	if wantFault(t, err, "ended before"); listing(t, to) != "f=old" {
		t.Errorf("got %s", listing(t, to))
	}
}
