package hostbundle

import (
	"fmt"
	"testing"
)

func TestParseUser(t *testing.T) {
	for text, want := range map[string]string{
		"0": "0:0", "root": "0:0", "54321": "54321:54321", "54321:7": "54321:7", "root:7": "0:7", "54321:root": "54321:0",
		"": "", ":": "", "0:": "", ":0": "", "-1": "", "4294967295": "", "0:0:0": "", " 0": "", "no such": "", "0:no such": "",
	} {
		got := ""
		if user, err := parseUser(text); err == nil {
			got = fmt.Sprintf("%d:%d", user.UID, user.GID)
		}
		if got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}
