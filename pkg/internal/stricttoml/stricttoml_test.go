package stricttoml

import (
	"strings"
	"testing"
	"time"
)

type settings struct {
	Debug  bool `toml:"debug"`
	Limits struct {
		Memory  Size     `toml:"memory"`
		Timeout Duration `toml:"timeout"`
		Hosts   []string `toml:"hosts"`
	} `toml:"limits"`
}

func TestDecodeReadsWhatEditorsSave(t *testing.T) {
	const plain = "[limits]\nmemory = '512m'\ntimeout = '1m30s'\n"
	for name, text := range map[string]string{
		"plain":    plain,
		"CRLF":     strings.ReplaceAll(plain, "\n", "\r\n"),
		"BOM":      "\ufeff" + plain,
		"UTF-16":   "\xff\xfe" + strings.Join(strings.Split(plain, ""), "\x00") + "\x00",
		"capital":  "[limits]\nmemory = '512M'\ntimeout = '90 s'",
		"IEC":      "[limits]\nmemory = '512MiB'\ntimeout = '1.5min'",
		"fraction": "[limits]\nmemory = '0.5 GB'\ntimeout = '90'",
		"integers": "[limits]\nmemory = 536_870_912\ntimeout = 90",
	} {
		var got settings
		if err := Decode("f.toml", []byte(text), &got); err != nil {
			t.Errorf("%s: %v", name, err)
		} else if got.Limits.Memory != 512<<20 || time.Duration(got.Limits.Timeout) != 90*time.Second {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestDecodeNamesThePlaceAndTheRemedy(t *testing.T) {
	for text, want := range map[string]string{
		"[limits]\r\nmemroy = 1":       `f.toml:2:1: unknown key "limits.memroy"; the nearest valid key is "limits.memory"`,
		"memory = 1":                   `f.toml:1:1: unknown key "memory"; the nearest valid key is "limits.memory"`,
		"[limit]":                      `f.toml:1:2: unknown key "limit"; the nearest valid key is "limits"`,
		"[limits]\nmemory = '5x'":      `f.toml:2:10: "5x" is not a size`,
		"[limits]\nmemory = -1":        `f.toml:2:10: "-1" is not a size`,
		"[limits]\nmemory = '1.5'":     `f.toml:2:10: the size "1.5" needs a unit`,
		"[limits]\nmemory = '999999t'": `f.toml:2:10: the size "999999t" is too large`,
		"[limits]\ntimeout = 'soon'":   `f.toml:2:11: "soon" is not a length of time`,
		"[limits]\nhosts = 'a'":        `f.toml:2:9: expected a list in [brackets], not this string`,
		"debug =\u00a0true":            `f.toml:1:8: this line has a no-break space`,
		"debug = 'yes'":                `f.toml:1:9: expected true or false`,
		"debug = true\ndebug = false":  `f.toml:2:1: `,
		"[limits]\nmemory = 512m":      `f.toml:2:13: `,
	} {
		if err := Decode("f.toml", []byte(text), new(settings)); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestPlaceSkipsCommentsAndLongerWords(t *testing.T) {
	if got := Place("f", []byte("a = 1\nb = ['read']\nc = 'readv' # read"), "read"); got != "f:2:7" {
		t.Errorf("got %s", got)
	}
}
