package engines

import (
	"fmt"
	"os"
	"strings"

	"github.com/csbx/csbx/test/internal/fixture"
)

const fetchLocally = "wget -qO- http://127.0.0.1"

func sidecar(s *session) {
	s.startServer("web", "--ipc shareable")
	s.must("exec web sh -c", "echo shared >/dev/shm/note")
	s.startIdle("--network container:web --pid container:web --ipc container:web -m 64m")
	s.execFacts("", []fact{
		{fetchLocally, "served"},
		{"cat /dev/shm/note", "shared"},
		{"pidof httpd | wc -w", "1"},
		{"test -e /www || echo own root", "own root"},
	})
	if s.client != "nerdctl" { // It cannot join a container that has joined another, on runc either.
		s.runFacts("--network container:main", []fact{{fetchLocally, "served"}})
	}
	s.checkCopiesOfAMember("main")
	s.must("update -m 96m --memory-swap 96m main")
	if s.viaShim && s.client == "docker" {
		s.wantMatch("the sidecar's limit", s.must("stats --no-stream --format {{.MemUsage}} main"), "/ 96MiB")
	}
	s.must("restart -t 10000 main")
	s.want("after a restart", s.sh(fetchLocally), "served")

	s.must("stop -t 10000 web")
	s.want("the sidecar's status", s.must("wait main"), 137)
	if s.csbx {
		s.wantMatch("the reason", s.try("logs main").Stderr, `^csbx: .*whose VM it shared, has stopped[^\n]*\n$`)
	}
	s.must("start web")
	s.must("start main")
	s.waitFor("after a restart of both", "served\n", func() string { return s.try("exec main " + fetchLocally).Stdout })
	s.must("kill main")
	s.must("rm -f main") // Podman removes no container that another depends on.
}

// checkCopiesOfAMember also names paths that only the host has. Podman looks for them in
// the mount namespace of the container's pid.
func (s *session) checkCopiesOfAMember(container string) {
	s.write("private", "the host's")
	s.want("cp out of a file of the host fails", s.try("cp", container+":"+s.path("private"), s.path("taken")).Status != 0, true)
	s.try("cp", s.path("private"), container+":"+s.path("planted"))
	_, err := os.Stat(s.path("planted"))
	s.want("cp in wrote to the host", err == nil, false)

	s.must("cp", s.path("private"), container+":/copied")
	s.must("exec "+container+" sh -c", "echo ' and the guest' >>/copied")
	s.must("cp", container+":/copied", s.path("back"))
	s.want("cp in and out", s.read("back"), "the host's and the guest")
}

func sidecarRefusals(s *session) {
	refused := func(flags, message string) {
		result := s.try("run --rm "+flags, busybox, "true")
		s.want(flags+": exit code", result.Status, 125)
		s.wantMatch(flags, result.Stderr, message)
	}
	s.startServer("plain", "--runtime runc")
	refused("--network container:plain", "run both containers on csbx")

	s.startServer("confined", "--runtime csbx-c-build")
	s.startIdle("--network container:confined --privileged")
	s.want("the page", s.sh(fetchLocally), "served")
	s.want("a denied call", s.try("exec main unshare -n true").Status, 159)
	// It gets the namespace on the host's side of the VM.
	outside := s.try("run --rm --runtime runc --network container:main", busybox, "sh", "-c", "ip -o -4 address; "+fetchLocally)
	s.want("runc has the owner's address", strings.Contains(outside.Stdout, s.inspect("confined", "{{.NetworkSettings.Networks.bridge.IPAddress}}")+"/"), true)
	s.wantMatch("runc on localhost", outside.Stderr, "refused")
}

func composeSidecar(s *session) {
	s.write("compose.yaml", fmt.Sprintf(`
services:
  web:
    image: %[1]s
    command: [sh, -c, %[2]q]
  client:
    image: %[1]s
    network_mode: service:web
    pid: service:web
    volumes: [".:/w"]
    command: [sh, -c, "until wget -qO /w/page http://localhost && wget -qO /w/by-name http://web && pidof httpd; do sleep 0.2; done; exit 3"]
`, busybox, serve))
	s.upAndDown("sidecar")
	s.want("the pages", s.read("page")+" "+s.read("by-name"), "served served")
}

func podmanPod(s *session) {
	s.must("pod create --name pod --infra-image "+busybox+" --infra-command", "sleep 100000")
	s.t.Cleanup(func() { s.must("pod rm -f -t 0 pod") })
	s.startServer("web", "--pod pod")
	s.must("exec web sh -c", "echo shared >/dev/shm/note")
	s.checkCopiesOfAMember("web")
	s.runFacts("--pod pod", []fact{{fetchLocally, "served"}, {"cat /dev/shm/note", "shared"}, {"hostname", "pod"}})
}

func watcher(s *session) {
	s.write("edited", "old")
	client := s.spawn(fmt.Sprintf("run --rm -v %s:/w:ro -v %s:/watcher", s.dir, fixture.Watcher(s.t)), busybox, "/watcher", "/w")
	client.await("ready")
	s.write("edited", "in place")
	client.await("/w/edited: in place;")
	s.write("saved", "renamed")
	s.check(os.Rename(s.path("saved"), s.path("edited")))
	client.await("/w/edited: renamed;")
	s.check(os.Remove(s.path("edited")))
	client.await("/w/edited: gone;")
}
