package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

const tryBoth = `for at in 203.0.113.1 203.0.113.2; do wget -qO- http://$at/ 2>/dev/null || echo refused; done`

func TestNarrowingASandboxWithNoList(t *testing.T) {
	// The server waits for a request, and nc for its answer.
	b := fixture.Shell(t, "sleep 86400 | (nc 203.0.113.2 80 2>&1; echo cut)")
	w := wire(t, b, "10.0.0.1")
	w.world.serveNames("10.0.0.1:53", testHosts)
	first := b.Start()
	expect(t, b.Exec("until netstat -tn | grep -q ESTABLISHED; do sleep 0.1; done; "+tryBoth), fixture.Result{Stdout: "hello\nhello\n"})
	for list, want := range map[string]string{"web.test": "cannot filter by SNI and Host", "http://web.test": "not a URL"} {
		fixture.ExpectFailure(t, b.Call("update", "--allow-egress", list, b.ID), 1, want)
	}
	b.Must("update", "--allow-egress", "203.0.113.1", "--allow-egress", "web6.test:81", "--pids-limit", "77", b.ID)
	expect(t, b.Exec(tryBoth+"; wget -qO- http://web6.test:81/; wget http://secret.test/ 2>&1 | grep -o 'bad address'; cat /sys/fs/cgroup/pids.max"),
		fixture.Result{Stdout: "hello\nrefused\nhello\nbad address\n77\n"})
	first.AwaitOutput("cut")
}

func TestANarrowerListHoldsForAPodsLaterContainers(t *testing.T) {
	pod := fixture.Idle(t).AsPod(0)
	pod.Spec.Annotations["io.csbx.egress.allow"] = "203.0.113.0/24"
	wire(t, pod, "10.0.0.1")
	pod.Start()
	early := fixture.Shell(t, tryBoth+"; exec sleep 86400").InPod(pod)
	early.Start().AwaitOutput("hello\nhello\n")
	early.Must("update", "--allow-egress", "203.0.113.1:80", early.ID)
	expect(t, fixture.Shell(t, tryBoth).InPod(pod).Run(), fixture.Result{Stdout: "hello\nrefused\n"})
	if saved := fixture.ReadFile(t, pod.StateRoot+"/"+pod.ID+"/sandbox.json"); !strings.Contains(saved, `"egress":{"filtered":true,"allow":["203.0.113.1:80"]`) {
		t.Errorf("the saved state lacks the list: %s", saved)
	}
}

// killUpdate kills an update when it is about to talk to the monitor, which it finds
// suspended. It is by then in the monitor's namespace, with a packet socket.
func killUpdate(t *testing.T, b *fixture.Bundle, monitor int, allow string) {
	t.Helper()
	packetSockets := func() int {
		return strings.Count(fixture.ReadFile(t, fmt.Sprintf("/proc/%d/net/packet", monitor)), "\n")
	}
	before, update := packetSockets(), b.Command("update", "--allow-egress", allow, b.ID)
	fixture.Check(t, errors.Join(unix.Kill(monitor, unix.SIGSTOP), update.Start()))
	fixture.Eventually(t, "the update has reached the monitor", func() bool { return packetSockets() > before })
	fixture.Check(t, update.Process.Kill())
	_ = update.Wait() // It says that it was killed.
	fixture.Check(t, unix.Kill(monitor, unix.SIGCONT))
}

func TestAnInterruptedUpdateStillNarrowsClones(t *testing.T) {
	b := fixture.Idle(t)
	b.Flags = []string{"--allow-egress", "203.0.113.0/24"}
	wire(t, b, "10.0.0.1")
	monitor := b.Start().PID
	killUpdate(t, b, monitor, "203.0.113.1")
	image := b.Checkpoint("--leave-running")

	clone := b.Twin()
	rewire(t, clone, 0)
	clone.Restore(image)
	expect(t, clone.Exec(tryBoth), fixture.Result{Stdout: "hello\nrefused\n"})

	// This is what an update leaves that dies between saving a list and sending it.
	saveOnly := func(old, next string) {
		path := b.StateRoot + "/" + b.ID + "/sandbox.json"
		saved, list := fixture.ReadFile(t, path), `"egress":{"filtered":true,"allow":[%s]`
		if !strings.Contains(saved, fmt.Sprintf(list, old)) {
			t.Fatalf("the saved state lacks %s: %s", old, saved)
		}
		fixture.WriteFile(t, path, strings.Replace(saved, fmt.Sprintf(list, old), fmt.Sprintf(list, next), 1), 0o600)
	}
	saveOnly(`"203.0.113.1"`, `"203.0.113.1:80"`)
	b.Must("update", "--allow-egress", "203.0.113.1:80", b.ID)
	expect(t, b.Exec("wget -qO- http://203.0.113.1:81/ 2>/dev/null || echo refused; "+tryBoth), fixture.Result{Stdout: "refused\nhello\nrefused\n"})

	saveOnly(`"203.0.113.1:80"`, "")
	sidecar := fixture.Shell(t, tryBoth).Beside(b, "net")
	sidecar.Flags = []string{"--allow-egress", "203.0.113.2"}
	expect(t, sidecar.Run(), fixture.Result{Stdout: "refused\nrefused\n"})
}
