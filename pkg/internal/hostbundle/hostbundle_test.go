package hostbundle

import (
	"strings"
	"testing"
)

func TestParseVolume(t *testing.T) {
	for text, want := range map[string]string{
		"/a:/b": "/a /b rw", "out:out": "/cwd/out /work/out rw", "../a/:/b:ro": "/a /b ro",
		"/a": "", ":/b": "", "/a:": "", "/a:/b:z": "", "/a:/b:ro:x": "",
	} {
		got := ""
		if m, err := parseVolume(text, "/cwd"); err == nil {
			got = strings.Join([]string{m.Source, m.Destination, m.Options[1]}, " ")
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestIsPrivate(t *testing.T) {
	for dir, want := range map[string]bool{"/": true, "/etc": true, "/home/a": true, "/srv/me": true, "/home/a/src": false, "/tmp/x": false} {
		if got := isPrivate(dir, "/srv/me"); got != want {
			t.Errorf("%s: got %v", dir, got)
		}
	}
}
