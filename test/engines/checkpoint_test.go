package engines

import (
	"io"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// remembering serves a page from memory, and says what it drew at its start.
const remembering = `drawn=$(head -c 9 /dev/urandom | base64); echo $drawn >/dev/shm/index.html; httpd -p 80 -h /dev/shm
trap 'echo $drawn; exit 7' TERM; echo $drawn; sleep 100000 & while :; do wait; done`

// startRemembering returns what the container drew.
func (s *session) startRemembering(flags string) string {
	s.must("run -d --name main "+flags, busybox, "sh", "-c", remembering)
	return s.awaitDrawn(func() string { return s.must("logs main") })
}

func (s *session) awaitDrawn(log func() string) (drawn string) {
	s.waitFor("the length of the log", "12", func() string {
		drawn = log()
		return strconv.Itoa(len(drawn))
	})
	return drawn
}

// forkRecipe returns the manual's commands for an engine's client.
func (s *session) forkRecipe() string {
	blocks := fixture.CodeBlocks(s.t, "../../docs/reference/checkpoints.md", "sh")
	return blocks[slices.IndexFunc(blocks, func(block string) bool { return strings.HasPrefix(block, s.client+" ") })]
}

func (s *session) wantNoUnpackedCopy() {
	s.waitFor("the copies of a guest's memory", "", func() string {
		return s.host.Must(s.t, "sh", "-c", `find "${CSBX_DATA_DIR:-/var/lib/csbx}" -name memory ! -path '*/templates/*'`)
	})
}

func dockerCheckpoint(s *session) {
	const flags = "--memory 100m -v /w"
	drawn := s.startRemembering(flags + " -p 8080:80")
	s.sh("echo written >/in-root; rm /bin/yes")
	// The manual leaves the flags, which must be the same, to its reader.
	s.host.Must(s.t, "sh", "-ec", strings.Replace(s.forkRecipe(), "--name clone", "--name clone --hostname clone -p 8081:80 "+flags, 1))
	s.want("the page after a checkpoint", s.fetch("http://127.0.0.1:8080"), drawn)
	s.must("checkpoint create main second")
	if s.viaShim {
		// Docker tells only runc's shim whether to end the container.
		s.want("the saved container", s.inspect("main", "{{.State.Status}}"), "running")
		s.must("kill main")
	}
	s.want("the status of the saved container", s.must("wait main"), 137)
	s.wantMatch("the list", s.must("checkpoint ls main"), `ready\s+second`)

	s.must("start --checkpoint second main")
	s.waitFor("the page after a restore", drawn, func() string { return s.fetch("http://127.0.0.1:8080") })

	s.must("create --name fresh "+flags, busybox, "true")
	checkpoints := func(name string) string {
		return "/var/lib/docker/containers/" + s.inspect(name, "{{.Id}}") + "/checkpoints"
	}
	s.host.Must(s.t, "cp", "-a", checkpoints("main")+"/ready", checkpoints("fresh"))
	s.wantMatch("a fork onto a fresh root", s.try("start --checkpoint ready fresh").Stderr, "lacks 2 of the changes .*docker commit")
	// To the clone, those changes are a part of its image.
	s.must("checkpoint create --leave-running clone again")
	s.host.Must(s.t, "cp", "-a", checkpoints("clone")+"/again", checkpoints("fresh"))
	s.wantMatch("a fork of a fork onto a fresh root", s.try("start --checkpoint again fresh").Stderr, "lacks 2 of the changes .*docker commit")

	s.want("the clone's root", s.must("exec clone cat /in-root"), "written")
	s.waitFor("the clone's page", drawn, func() string { return s.fetch("http://127.0.0.1:8081") })
	address := s.inspect("clone", "{{.NetworkSettings.Networks.bridge.IPAddress}}")
	s.want("the clone's names", s.must("exec clone sh -c", "hostname; hostname -i; ip -o -4 address show eth0 | grep -c "+address), "clone\n"+address+"\n1")
	s.must("stop -t 600 main clone")
	s.want("the statuses", s.must("wait main clone"), "7\n7")
	s.want("the logs", s.must("logs main")+" "+s.must("logs clone"), drawn+"\n"+drawn+" "+drawn)
	s.wantNoUnpackedCopy()
}

func podmanCheckpoint(s *session) {
	drawn := s.startRemembering("--memory 100m")
	s.sh("echo written >/in-root")
	page := func(name string) func() string {
		return func() string { return s.fetch("http://" + s.inspect(name, "{{.NetworkSettings.IPAddress}}")) }
	}
	s.must("container checkpoint main")
	s.must("container restore main")
	s.waitFor("the page after a restore", drawn, page("main"))

	s.must("container checkpoint --leave-running --export", s.path("saved.tar"), "main")
	s.must("container restore --name clone --import", s.path("saved.tar"))
	s.waitFor("the clone's page", drawn, page("clone"))
	s.want("the clone's root", s.must("exec clone cat /in-root"), "written")
	s.must("stop -t 600 main clone")
	s.want("the statuses", s.must("wait main clone"), "7\n7")
}

func taskCheckpoint(s *session) {
	s.must("run -d --memory-limit 100000000 --log-uri file://"+s.path("log"), busybox, "main", "sh", "-c", remembering)
	drawn := s.awaitDrawn(func() string { return s.read("log") })
	events := s.watchEvents()
	s.must("tasks exec --exec-id e main sh -c", "echo written >/in-root")
	s.host.Must(s.t, "sh", "-ec", s.forkRecipe())
	events.await("/tasks/checkpointed")
	for _, name := range []string{"main", "clone1", "clone2"} {
		s.want("what "+name+" has", s.must("tasks exec --exec-id e "+name+" sh -c", "cat /dev/shm/index.html /in-root; echo >/in-root"), drawn+"\nwritten")
	}
	s.wantMatch("a fork onto a fresh root", s.try("containers restore --live fresh ready").Stderr, `"/in-root".*give --rw`)
	s.must("tasks delete --force clone1 clone2")
	s.wantNoUnpackedCopy()
}

// The output passes through the shim's pipe and containerd's FIFO to ctr, which stops
// reading at the exit, and whose own reader is slow.
func TestTheShimLosesNoOutputAtACheckpoint(t *testing.T) {
	host := newHost(t, "sid")
	host.StartContainerd(t, "")
	host.Must(t, "cp", "-a", daemon.Cached(t, "roots/busybox"), "rootfs")
	run := host.Command(t.Context(), "ctr", "run", "--runtime", "io.containerd.csbx.v2", "--memory-limit", "100663296",
		"--env", "PATH=/bin", "--rootfs", host.Dir+"/rootfs", "job", "sh", "-c", "seq 250000; true")
	stdout, err := run.StdoutPipe()
	fixture.Check(t, err)
	fixture.Check(t, run.Start())
	var got strings.Builder
	_, err = io.CopyN(&got, stdout, 8<<10)
	fixture.Check(t, err)
	daemon.Eventually(t, "the writer to stall", func() bool {
		const stalled = `io=/proc/$(pidof seq)/io; before=$(cat $io); sleep 0.5; [ "$before" = "$(cat $io)" ]`
		return host.Run(t, "", "ctr", "task", "exec", "--exec-id", "look", "job", "sh", "-c", stalled).Status == 0
	})
	host.Must(t, "cp", "/run/containerd/io.containerd.runtime.v2.task/default/job/config.json", ".")
	saved, read := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(read)
		for err := error(nil); err == nil; _, err = io.CopyN(&got, stdout, 8<<10) {
			select {
			case <-saved:
			case <-time.After(time.Second):
			}
		}
	}()
	host.Must(t, "ctr", "task", "checkpoint", "--exit", "--image-path", host.Dir+"/image", "job")
	close(saved)
	<-read
	_ = run.Wait() // It has the status of a killed container.

	// ctr restores only from its own store, and then does not wait for the output.
	rest := host.Run(t, "", "csbx-runtime", "restore", "--image-path", "image", "clone")
	if whole := fixture.Seq(250_000); rest.Status != 0 || got.String()+rest.Stdout != whole {
		t.Errorf("%d and then %d of %d bytes came; the restore gave %d and %q", got.Len(), len(rest.Stdout), len(whole), rest.Status, rest.Stderr)
	}
}
