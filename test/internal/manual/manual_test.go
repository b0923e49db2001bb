package manual

import (
	"context"
	"fmt"
	"io/fs"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestEveryLinkResolves(t *testing.T) {
	pages := []string{"../../../README.md"}
	fixture.Check(t, filepath.WalkDir("../../../docs", func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			pages = append(pages, path)
		}
		return err
	}))
	for _, path := range pages {
		if err := CheckLinks(path); err != nil {
			t.Error(err)
		}
	}
}

// write makes a page, in whose text ~ is a backtick.
func write(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "page.md")
	fixture.WriteFile(t, path, strings.ReplaceAll(text, "~", "`"), 0o644)
	return path
}

func expectFault(t *testing.T, what, got, want string) {
	t.Helper()
	if (got == "") != (want == "") || !strings.Contains(got, want) {
		t.Errorf("%s: got the fault %q, want %q", what, got, want)
	}
}

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func TestLinks(t *testing.T) {
	const headings = "# ~ps --guest~, a/b\n# Twice\n# Twice\n~~~sh\n# Comment\n~~~\n"
	for link, want := range map[string]string{
		"[a](#ps---guest-ab) [b](page.md#twice-1) [c](.) [d](https://example.com/#x) ~[e](code)~": "",
		"[a](#twice-2)":                    "page.md:7: the link to #twice-2: there is no such heading",
		"[a](page.md#comment)":             "no such heading",
		"[a](other.md#twice)":              "no such file",
		"| a |\n|---|\n| [b](other.md) |":  "no such file",
		"[a\nb][name]\n\n[name]: other.md": "no such file",
	} {
		expectFault(t, link, textOf(CheckLinks(write(t, headings+link))), want)
	}
}

// recorder is a test whose failures are expected.
type recorder struct {
	testing.TB
	faults   string
	cleanups []func()
}

func (r *recorder) Errorf(format string, args ...any) { r.faults += fmt.Sprintf(format, args...) }
func (r *recorder) Fatalf(format string, args ...any) { r.Errorf(format, args...); runtime.Goexit() }
func (r *recorder) Fatal(args ...any)                 { r.Fatalf("%s", fmt.Sprint(args...)) }
func (r *recorder) Failed() bool                      { return r.faults != "" }
func (r *recorder) Cleanup(f func())                  { r.cleanups = append(r.cleanups, f) }

// faultsOf reads a guide, and returns what a test would fail with.
func faultsOf(t *testing.T, g Guide, read func(*Reader)) string {
	r, done := &recorder{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		read(g.Open(r, func(ctx context.Context, args ...string) *exec.Cmd {
			cmd := exec.CommandContext(ctx, args[0], args[1:]...)
			cmd.Dir = filepath.Dir(g.Path)
			return cmd
		}))
	}()
	<-done
	for _, cleanup := range r.cleanups {
		cleanup()
	}
	return r.faults
}

func TestFollowing(t *testing.T) {
	sh := func(script string) string { return "~~~sh\n" + script + "\n~~~\n\n" }
	text := func(output string) string { return "~~~text\n" + output + "\n~~~\n\n" }
	const differs = "shows another output"
	for _, c := range []struct {
		page  string
		guide Guide
		fault string
	}{
		{page: sh("a='x y'; alias say=echo") + sh("say $a; printf z >&2; cat") + text("x y\nz")},
		{page: "Save it as ~f.c~:\n~~~c\nit's $a\n~~~\n" + sh("cat f.c") + text("it's $a")},
		{page: sh("seq 10 15") + text("...\n12\n...\n1...\n15\n...")},
		{page: sh("seq 3") + text("1...3"), fault: differs},
		{page: sh("seq 3") + text("1\n2"), fault: differs},
		{page: sh("echo 12") + text("...\n2"), fault: differs},
		{page: sh("echo"), fault: "page.md:1: the page " + differs},
		{page: sh("echo"), guide: Guide{Terse: true}},
		{page: sh("echo pid $$") + text("pid 0"), guide: Guide{Varies: regexp.MustCompile(`pid \d+`)}},
		{page: sh("echo pid none") + text("pid 0"), guide: Guide{Varies: regexp.MustCompile(`pid \d+`)}, fault: differs},
		{page: sh("false\ntrue"), fault: "fails with status 1"},
		{page: sh("false\necho $?") + text("1")},
		{page: sh("exit"), fault: "does not end"},
		{page: text("it broke"), guide: Guide{Causes: map[string]string{"broke": "echo a; echo it broke; false"}}},
		{page: text("it broke"), guide: Guide{Causes: map[string]string{"broke": "echo it works"}}, fault: differs},
		{page: sh("echo a") + text("b"), guide: Guide{Exceptions: []Exception{{Text: " a", Instead: " b", Reason: "r"}}}},
		{page: sh("false") + sh("echo"), guide: Guide{Exceptions: []Exception{{Text: "false", Skip: true, Reason: "r"}}}, fault: differs},

		{page: text("it broke"), fault: "no test causes"},
		{page: "~~~bash\nls\n~~~\n", fault: "no test uses"},
		{page: "- Then:\n\n  ~~~\n  ls\n  ~~~\n", fault: "no test uses"},
		{page: "    ls\n", fault: "indented"},
		{page: "Run ~sudo ls~.", fault: "within a line"},
		{page: sh("true"), guide: Guide{Causes: map[string]string{"gone": "false"}}, fault: "no message has"},
		{page: sh("true"), guide: Guide{Exceptions: []Exception{{Text: "gone", Reason: "r"}}}, fault: "no step"},
		{page: sh("true"), guide: Guide{Exceptions: []Exception{{Text: "true", Skip: true}}}, fault: "no reason"},
	} {
		c.guide.Path = write(t, c.page)
		expectFault(t, c.page, faultsOf(t, c.guide, (*Reader).Finish), c.fault)
	}
	half := Guide{Path: write(t, sh("true")+sh("echo"))}
	expectFault(t, "half of a guide", faultsOf(t, half, func(r *Reader) { r.UpTo("echo") }), "page.md:5: the test ends before")
}
