package release

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// standIn is an archive laid out like a release. Each file holds its own name.
func standIn(t *testing.T, names ...string) []byte {
	t.Helper()
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	files := tar.NewWriter(zipped)
	for _, name := range names {
		headerErr := files.WriteHeader(&tar.Header{Name: "release-v1-x/" + name, Size: int64(len(name))})
		if _, err := files.Write([]byte(name)); errors.Join(headerErr, err) != nil {
			t.Fatal(headerErr, err)
		}
	}
	if err := errors.Join(files.Close(), zipped.Close()); err != nil {
		t.Fatal(err)
	}
	return archive.Bytes()
}

func served(t *testing.T, pinned []byte, handler http.HandlerFunc) Release {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return Release{Tag: "v1", Architecture: "x", URL: server.URL, SHA256: fmt.Sprintf("%x", sha256.Sum256(pinned))}
}

func TestInstall(t *testing.T) {
	archive := standIn(t, "firecracker-v1-x.debug", "firecracker-v1-x", "LICENSE", "jailer-v1-x")
	release := served(t, archive, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/moved" {
			http.Redirect(w, r, "/moved", http.StatusFound)
			return
		}
		// Some mirrors label a .tgz so.
		w.Header().Set("Content-Encoding", "gzip")
		_, _ = w.Write(archive)
	})
	dir := filepath.Join(t.TempDir(), "bin")
	var done, total int64
	if err := release.Install(t.Context(), dir, func(d, all int64) { done, total = d, all }); err != nil {
		t.Fatal(err)
	}
	if size := int64(len(archive)); done != size || total != size {
		t.Errorf("progress ended at %d of %d, want %d", done, total, size)
	}
	for _, name := range Programs {
		text, readErr := os.ReadFile(filepath.Join(dir, name))
		info, err := os.Stat(filepath.Join(dir, name))
		if errors.Join(readErr, err) != nil || string(text) != name+"-v1-x" || info.Mode() != 0o755 {
			t.Errorf("%s: %q, %v, %v", name, text, info, err)
		}
	}
	if entries, _ := os.ReadDir(dir); len(entries) != len(Programs) {
		t.Errorf("the directory holds %v", entries)
	}
}

func TestAFailureInstallsNothing(t *testing.T) {
	whole, half := standIn(t, "firecracker-v1-x", "jailer-v1-x"), standIn(t, "firecracker-v1-x")
	send := func(body []byte) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(body) }
	}
	for want, release := range map[string]Release{
		"its SHA-256 is":     served(t, half, send(whole)),
		"does not hold both": served(t, half, send(half)),
		"404 Not Found":      served(t, whole, http.NotFound),
		"unexpected EOF": served(t, whole, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", fmt.Sprint(len(whole)))
			send(whole[:10])(w, r)
		}),
	} {
		dir := t.TempDir()
		if err := release.Install(t.Context(), dir, func(_, _ int64) {}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if entries, _ := os.ReadDir(dir); len(entries) > 0 {
			t.Errorf("%s: left %v", want, entries)
		}
	}
}

func TestChoose(t *testing.T) {
	hash := strings.Repeat("ab", 32)
	newer := Release{
		Tag: "v1.18.0", Architecture: "x86_64", SHA256: hash,
		URL: "https://github.com/firecracker-microvm/firecracker/releases/download/v1.18.0/firecracker-v1.18.0-x86_64.tgz",
	}
	for given, want := range map[[2]string]Release{
		{"", ""}:           Official,
		{Official.Tag, ""}: Official,
		{"v1.18.0", hash}:  newer,
		{" 1.18.0", strings.ToUpper(hash) + "  firecracker-v1.18.0-x86_64.tgz\r\n"}: newer,
		{"v1.18.0", ""}:       {},
		{"v1.18.0", hash[1:]}: {},
		{"", hash}:            {},
		{"latest", hash}:      {},
		{"1.18.0/../x", hash}: {},
		{"v1.15.1", hash}:     {},
	} {
		if got, err := Choose(given[0], given[1]); got != want || (err != nil) != (want == Release{}) {
			t.Errorf("%q: got %+v, %v", given, got, err)
		}
	}
}
