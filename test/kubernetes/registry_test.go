package kubernetes

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

type object = map[string]any

// image is the busybox root with a few files more.
type image struct {
	user  string
	cmd   []string
	files []file
}

type file struct {
	name, content string
	mode          int64
}

// webServer is a script that is named like a real server, and serves a page.
func webServer(name string, port int) image {
	script := fmt.Sprintf("#!/bin/sh\necho $$ >/var/run/%s.pid\necho %[1]s starts\nbusybox httpd -f -p %d -h /www &\nwait\n", name, port)
	return image{cmd: []string{"/usr/bin/" + name, "master process"}, files: []file{
		{"usr/bin/" + name, script, 0o755}, {"www/index.html", "hello\n", 0o644}, {"var/run/.keep", "", 0o644},
	}}
}

// imageFor stands in for the public image of that name, as far as critest can tell.
func imageFor(name, tag, probe string) image {
	switch name {
	case "pause":
		return image{user: "65535:65535", cmd: []string{"sleep", "2147483647"}, files: []file{{"name", tag, 0o644}}}
	case "busybox":
		// Debian's busybox lacks these two. pgrep leaves out the pod's pause, which here is a sleep.
		return image{cmd: []string{"sh"}, files: []file{
			{"bin/pgrep", "#!/bin/sh\npidof \"$1\" | xargs -n1 | grep -vx 1\n", 0o755},
			{"bin/ipcs", "#!/bin/sh\nawk 'NR > 1 { print $2 }' /proc/sysvipc/shm\n", 0o755},
		}}
	case "probe":
		return image{files: []file{{"bin/probe", probe, 0o755}}}
	case "nonewprivs":
		return image{cmd: []string{"/bin/probe"}, files: []file{{"bin/probe", probe, 0o4755}}}
	case "nginx", "httpd":
		return webServer(name, 80)
	case "hostnet-nginx-" + runtime.GOARCH:
		return webServer("nginx", 12003)
	case "test-image-user-uid":
		return image{user: "1002"}
	case "test-image-user-username":
		return image{user: "www-data"}
	case "test-image-user-uid-group":
		return image{user: "1003:1004"}
	case "test-image-user-username-group":
		return image{user: "www-data:1004"}
	case "test-image-predefined-group":
		return image{user: "1000", files: []file{
			{"etc/passwd", "root:x:0:0::/:/bin/sh\ndefault-user:x:1000:1000::/:/bin/sh\n", 0o644},
			{"etc/group", "root:x:0:\ndefault-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n", 0o644},
		}}
	case "test-image-tags":
		tag = "" // One image under every tag.
	}
	return image{cmd: []string{"sh"}, files: []file{{"name", name + ":" + tag, 0o644}}}
}

// registry is the pulling half of an image registry. It makes each image when it is first asked for.
type registry struct {
	base  []byte
	probe string
	blobs sync.Map
}

func newRegistry(t testing.TB) *registry {
	var base bytes.Buffer
	archive := tar.NewWriter(&base)
	fixture.Check(t, archive.AddFS(os.DirFS(daemon.Cached(t, "roots/busybox"))))
	fixture.Check(t, archive.Close())
	return &registry{base: base.Bytes(), probe: fixture.ReadFile(t, daemon.Bin(t, ".stage/test/pod-probe"))}
}

const manifestType = "application/vnd.oci.image.manifest.v1+json"

var registryPath = regexp.MustCompile(`^/v2/(.+)/(manifests|blobs)/([^/]+)$`)

func (r *registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	match := registryPath.FindStringSubmatch(request.URL.Path)
	if match == nil {
		http.NotFound(w, request)
		return
	}
	digest := match[3]
	if !strings.HasPrefix(digest, "sha256:") {
		var err error
		if digest, err = r.build(imageFor(path.Base(match[1]), match[3], r.probe)); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
	}
	blob, ok := r.blobs.Load(digest)
	if !ok {
		http.NotFound(w, request)
		return
	}
	if match[2] == "manifests" {
		w.Header().Set("Content-Type", manifestType)
	}
	w.Header().Set("Docker-Content-Digest", digest)
	http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(blob.([]byte)))
}

type descriptor struct {
	MediaType string `json:"mediaType"`
	Digest    string `json:"digest"`
	Size      int    `json:"size"`
}

func (r *registry) store(mediaType string, blob []byte) descriptor {
	d := descriptor{mediaType, fmt.Sprintf("sha256:%x", sha256.Sum256(blob)), len(blob)}
	r.blobs.Store(d.Digest, blob)
	return d
}

// build stores an image, and returns its manifest's digest.
func (r *registry) build(i image) (string, error) {
	var top bytes.Buffer
	archive := tar.NewWriter(&top)
	for _, f := range i.files {
		if err := archive.WriteHeader(&tar.Header{Name: f.name, Mode: f.mode, Size: int64(len(f.content))}); err != nil {
			return "", err
		}
		if _, err := archive.Write([]byte(f.content)); err != nil {
			return "", err
		}
	}
	if err := archive.Close(); err != nil {
		return "", err
	}
	const layerType = "application/vnd.oci.image.layer.v1.tar"
	layers := []descriptor{r.store(layerType, r.base), r.store(layerType, top.Bytes())}
	config, err := json.Marshal(object{
		"architecture": runtime.GOARCH, "os": "linux",
		"config": object{"User": i.user, "Cmd": i.cmd, "Env": []string{"PATH=/usr/bin:/bin"}},
		"rootfs": object{"type": "layers", "diff_ids": []string{layers[0].Digest, layers[1].Digest}},
	})
	if err != nil {
		return "", err
	}
	manifest, err := json.Marshal(object{
		"schemaVersion": 2, "mediaType": manifestType, "layers": layers,
		"config": r.store("application/vnd.oci.image.config.v1+json", config),
	})
	return r.store(manifestType, manifest).Digest, err
}
