package configedit

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

func TestJSONKeepsTheLayout(t *testing.T) {
	for _, test := range []struct{ before, after string }{
		{"{}\n", "{\n  \"r\": {\n    \"x\": 1\n  }\n}\n"},
		{`{"z":1e3,"a":"}\""}`, `{"z":1e3,"a":"}\"","r": {"x": 1}}`},
		{"\ufeff{\r\n\t\"z\": [1]\r\n}", "\ufeff{\r\n\t\"z\": [1],\r\n\t\"r\": {\r\n\t\t\"x\": 1\r\n\t}\r\n}"},
		{"{\n \"r\": {\n   \"y\": {}\n },\n \"a\": 2\n}", "{\n \"r\": {\n   \"y\": {},\n   \"x\": 1\n },\n \"a\": 2\n}"},
		{`{"a": {"r": 1}}`, `{"a": {"r": 1},"r": {"x": 1}}`},
	} {
		j, err := ParseJSON("f", []byte(test.before))
		check(t, err)
		if j.Set([]byte("1"), "r", "x"); string(j.Text()) != test.after {
			t.Errorf("got %q, want %q", j.Text(), test.after)
		}
		if j.Delete("r", "x"); j.IsEmpty("r") {
			j.Delete("r")
		}
		if string(j.Text()) != test.before {
			t.Errorf("undone, got %q, want %q", j.Text(), test.before)
		}
	}
}

func TestJSONDeletesAFirstMember(t *testing.T) {
	j, err := ParseJSON("f", []byte(`{ "a": 1, "b": 2 }`))
	check(t, err)
	if j.Delete("a"); string(j.Text()) != `{ "b": 2 }` {
		t.Errorf("got %s", j.Text())
	}
}

func TestJSONFaultsHaveAPlace(t *testing.T) {
	for text, want := range map[string]string{
		"{\n  \"a\": 1,\n}":      "f:3:1: JSON allows no comma before }",
		"{\n  // note\n}":        "f:2:3: JSON has no comments",
		"{“a”: 1}":               "f:1:2: JSON does not allow U+201C",
		`{"a": 1`:                "f:1:7: unexpected end",
		`{} {}`:                  "f:1:4: invalid character",
		`[]`:                     "f:1:1: expected an object",
		`null`:                   "f:1:1: expected an object",
		"{\"a\": 1,\n \"a\": 2}": `f:2:2: the key "a" is there twice`,
	} {
		if _, err := ParseJSON("f", []byte(text)); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func withBlock(text, lines string) (string, error) {
	file, err := ParseTOML("f", []byte(text))
	if err != nil {
		return "", err
	}
	edited, err := file.WithBlock(lines)
	return string(edited), err
}

func TestTOMLBlock(t *testing.T) {
	const lines = "[a.b]\nc = 1\n"
	const block = blockBegin + "\n" + lines + blockEnd + "\n"
	const stale = blockBegin + "\n[a.old]\n" + blockEnd + "\n"
	for _, test := range []struct{ before, after, undone string }{
		{"", block, ""},
		{"\ufeff", "\ufeff" + block, "\ufeff"},
		{"x = 1 # note", "x = 1 # note\n" + block, "x = 1 # note\n"},
		{"x = 1\r\n", "x = 1\r\n" + strings.ReplaceAll(block, "\n", "\r\n"), "x = 1\r\n"},
		{"[a]\n" + stale + "[z]\n", "[a]\n" + block + "[z]\n", "[a]\n[z]\n"},
	} {
		for _, step := range [][3]string{{test.before, lines, test.after}, {test.after, lines, test.after}, {test.after, "", test.undone}} {
			if got, err := withBlock(step[0], step[1]); err != nil || got != step[2] {
				t.Errorf("%q with %q: got %q, %v; want %q", step[0], step[1], got, err, step[2])
			}
		}
	}
	for text, want := range map[string]string{
		"\nx = = 1":         "f:2:5: ",
		"a = {d = 1}":       "f cannot take csbx's tables",
		blockBegin + "\n":   "f:1:1: csbx's block has no line",
		stale + "key = 1\n": "f:4:1: the keys after csbx's block",
		"x = 1\ry = 2\r":    "f:1:6: a line ends in a lone carriage return",
	} {
		if _, err := withBlock(text, lines); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestApplyKeepsLinkAndMode(t *testing.T) {
	dir := t.TempDir()
	target, link := filepath.Join(dir, "target"), filepath.Join(dir, "link")
	check(t, os.Symlink("target", link))
	if _, err := Read(link); err == nil {
		t.Error("a dangling link was taken for an absent file")
	}
	check(t, os.WriteFile(target, []byte("old"), 0o600))
	check(t, os.Chmod(target, 0o640))
	change, err := Read(link)
	check(t, err)
	change.New = []byte("new")
	check(t, change.Backup())
	check(t, change.Apply())
	for path, want := range map[string]string{target: "new", change.BackupPath(): "old"} {
		text, err := os.ReadFile(path)
		check(t, err)
		info, err := os.Stat(path)
		check(t, err)
		if string(text) != want || info.Mode() != 0o640 {
			t.Errorf("%s holds %q with mode %v", path, text, info.Mode())
		}
	}
}
