package daemon

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// Image describes an image of one layer, since the tests have no registry.
type Image struct {
	// Name is the full reference, such as docker.io/library/busybox:latest.
	Name string
	// Root names a root file system of the test cache, such as "busybox".
	Root string
	// Exclude lists tar patterns of what to leave out of Root.
	Exclude []string
	// Programs are files to add to /bin.
	Programs []string
	// Cmd is the default command.
	Cmd []string
}

// Save writes the image in the format of "docker save", which every engine
// loads, and returns the file's path.
func (i Image) Save(t testing.TB) string {
	t.Helper()
	dir := t.TempDir()
	layer := filepath.Join(dir, "layer.tar")
	args := []string{"--create", "--numeric-owner", "--file", layer}
	for _, pattern := range i.Exclude {
		args = append(args, "--exclude", pattern)
	}
	fixture.OnHost(t, "tar", append(args, "--directory", Cached(t, filepath.Join("roots", i.Root)), ".")...)
	for _, program := range i.Programs {
		fixture.OnHost(t, "tar", "--append", "--file", layer, "--transform", "s,^,./bin/,", "--directory", filepath.Dir(program), filepath.Base(program))
	}

	type object = map[string]any
	fixture.WriteJSON(t, filepath.Join(dir, "config.json"), object{
		"architecture": runtime.GOARCH,
		"os":           "linux",
		"created":      "2020-01-01T00:00:00Z",
		"config":       object{"Cmd": i.Cmd, "Env": []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}},
		"rootfs":       object{"type": "layers", "diff_ids": []string{digest(t, layer)}},
		"history":      []object{{"created": "2020-01-01T00:00:00Z"}},
	})
	fixture.WriteJSON(t, filepath.Join(dir, "manifest.json"), []object{
		{"Config": "config.json", "RepoTags": []string{i.Name}, "Layers": []string{"layer.tar"}},
	})
	archive := filepath.Join(dir, "image.tar")
	fixture.OnHost(t, "tar", "--create", "--remove-files", "--file", archive, "--directory", dir, "manifest.json", "config.json", "layer.tar")
	return archive
}

func digest(t testing.TB, path string) string {
	t.Helper()
	file, err := os.Open(path)
	fixture.Check(t, err)
	defer file.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	fixture.Check(t, err)
	return fmt.Sprintf("sha256:%x", hash.Sum(nil))
}
