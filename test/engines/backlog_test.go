package engines

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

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
		return host.Run(t, "", "ctr", "task", "exec", "--exec-id", "look", "job", "sh", "-c", stalled).Code == 0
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
	if whole := fixture.Seq(250_000); rest.Code != 0 || got.String()+rest.Stdout != whole {
		t.Errorf("%d and then %d of %d bytes came; the restore gave %d and %q", got.Len(), len(rest.Stdout), len(whole), rest.Code, rest.Stderr)
	}
}
