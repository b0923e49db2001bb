package profile

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// cached compiles rules into a new cache, and returns that and their entry.
func cached(t *testing.T, r rules) (Cache, string) {
	dir := t.TempDir()
	must(Cache(dir).compile(r))
	return Cache(dir), must(filepath.Glob(dir + "/*"))[0]
}

func TestTheCacheIsUsed(t *testing.T) {
	r := must(Load(Build)).rules
	cache, entry := cached(t, r)
	written := time.Unix(1, 0)
	if err := os.Chtimes(entry, written, written); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(must(cache.compile(r)), must(r.compile())) {
		t.Error("the cache gave another program")
	}
	if !must(os.Stat(entry)).ModTime().Equal(written) {
		t.Error("the rules were compiled again")
	}
}

func TestABadEntryIsAMiss(t *testing.T) {
	strict, lax := rules{"socket": {firstArg(1)}}, rules{"socket": {firstArg(2)}}
	cache, entry := cached(t, strict)
	_, laxEntry := cached(t, lax)
	good := must(os.ReadFile(entry))
	changed := bytes.Clone(good)
	changed[len(changed)-1] ^= 0x7f
	for name, bad := range map[string][]byte{
		"empty": nil, "cut short": good[:len(good)-8], "changed": changed, "for other rules": must(os.ReadFile(laxEntry)),
	} {
		if err := os.WriteFile(entry, bad, 0o600); err != nil {
			t.Fatal(err)
		}
		if !bytes.Equal(must(cache.compile(strict)), must(strict.compile())) {
			t.Errorf("an entry that is %s was used", name)
		}
	}
}

func TestACacheThatCannotBeWrittenCostsOnlyTime(t *testing.T) {
	if !bytes.Equal(must(Cache(os.DevNull).compile(initRules)), must(initRules.compile())) {
		t.Error("it gave another program")
	}
}
