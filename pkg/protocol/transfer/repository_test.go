package transfer

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// plant makes directories, whose names end in a slash, and files that hold "old".
func plant(t *testing.T, dir, names string) {
	for name := range strings.FieldsSeq(names) {
		parent, base := filepath.Split(name)
		check(t, os.MkdirAll(filepath.Join(dir, parent), 0o755))
		if base != "" {
			check(t, os.WriteFile(filepath.Join(dir, name), []byte("old"), 0o644))
		}
	}
}

func TestTheMetadataOfARepositoryThatWasThereIsSpared(t *testing.T) {
	const bare = "b/HEAD b/objects/ b/refs/"
	for name, c := range map[string]struct {
		there, sent  string
		above        Standing
		want, spared string
	}{
		"hooks and settings": {
			there: ".git/config", sent: ".git/ .git/config .git/hooks/ .git/hooks/pre-commit x.c",
			want: ".git/ .git/config=old x.c=new", spared: `".git"`,
		},
		"the file of a worktree or a submodule": {there: "sub/.git", sent: "sub/ sub/.git sub/x", want: "sub/ sub/.git=old sub/x=new", spared: `"sub/.git"`},
		"other systems":                         {there: "a/.hg/ b/.svn/", sent: "a/.hg/hgrc b/.svn/wc.db", want: "a/ a/.hg/ b/ b/.svn/", spared: `"a/.hg", "b/.svn"`},
		"another case":                          {there: ".git/", sent: ".GIT/ .GIT/config", want: ".git/", spared: `".GIT"`},
		"another system beside it":              {there: ".git/", sent: ".hg/ .hg/hgrc", want: ".git/", spared: `".hg"`},
		"a bare repository":                     {there: bare, sent: "b/ b/HEAD b/hooks/ b/hooks/update", want: "b/ b/HEAD=old b/objects/ b/refs/", spared: `"b"`},
		"one that would shadow it":              {there: ".git/ src/", sent: "src/.git/ src/.git/config", want: ".git/ src/", spared: `"src/.git"`},
		"one that would shadow one above":       {above: Working, sent: ".git", spared: `".git"`},
		"a bare one that would shadow it": {
			there: ".git/ src/", sent: "src/head src/objects/ src/HEAD src/refs/ src/refs/x src/commondir",
			want: ".git/ src/ src/HEAD=new src/head=new src/objects/", spared: `"src/refs", "src/commondir"`,
		},

		"a clone in a new directory": {there: ".git/", sent: "z/ z/.git/ z/.git/config", want: ".git/ z/ z/.git/ z/.git/config=new"},
		"a first repository":         {there: "src/", sent: ".git/ .git/config src/.git", want: ".git/ .git/config=new src/ src/.git=new"},
		"a first bare one":           {there: "b/", sent: bare + " b/config", want: "b/ b/HEAD=new b/config=new b/objects/ b/refs/"},
		"everyday names":             {there: ".git/", sent: "CVS/ cvs/ cvs/x cvsroot", want: ".git/ cvs/ cvs/x=new cvsroot=new", spared: `"CVS"`},
		"like names":                 {there: ".git/", sent: ".gitignore .github/ head", want: ".git/ .github/ .gitignore=new head=new"},
	} {
		dir, stream := t.TempDir(), ""
		plant(t, dir, c.there)
		for name := range strings.FieldsSeq(c.sent) {
			if path, isDir := strings.CutSuffix(name, "/"); isDir {
				stream += folder(path)
			} else {
				stream += file(path, "new")
			}
		}
		r := receiverFor(t, dir, Rules{UID: os.Getuid(), GID: os.Getgid(), SpareRepositories: &c.above})
		err := r.Receive(strings.NewReader(stream + end))
		if got := listing(t, dir); err != nil || got != c.want || r.LeftOut() != (LeftOut{Metadata: c.spared}) {
			t.Errorf("%s: made %q, left out %+v, and got %v", name, got, r.LeftOut(), err)
		}
	}
}

// A second name stands for another spelling, which only some file systems have.
func TestMetadataIsKnownUnderAnyName(t *testing.T) {
	dir := t.TempDir()
	plant(t, dir, ".git")
	check(t, os.Link(dir+"/.git", dir+"/GIT~1"))
	r := receiverFor(t, dir, Rules{UID: os.Getuid(), GID: os.Getgid(), SpareRepositories: new(Outside)})
	check(t, r.Receive(strings.NewReader(file("GIT~1", "new")+end)))
	if got := listing(t, dir); got != ".git=old GIT~1=old" {
		t.Error(got)
	}
}

func TestStandingGoesByAllAbove(t *testing.T) {
	top := t.TempDir()
	plant(t, top, "plain/ tree/.hg/store/ tree/src/deep/ bare/HEAD bare/objects/ bare/refs/ bare/hooks/")
	for path, want := range map[string]Standing{
		"tree": Working, "tree/src/deep": Working, "tree/.hg": Metadata, "tree/.hg/store": Metadata, "bare": Metadata, "bare/hooks": Metadata,
	} {
		dir, err := os.Open(filepath.Join(top, path))
		check(t, err)
		if got, err := StandingOf(dir); got != want || err != nil {
			t.Errorf("%s: got %d, %v", path, got, err)
		}
		dir.Close()
	}
}
