package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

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

	clone, w := b.Twin(), wiring{newNetns(t), newNetns(t)}
	w.plug(0)
	w.container.ip("route add default via 10.0.0.1")
	w.world.ip("address add 203.0.113.1 dev lo", "address add 203.0.113.2 dev lo")
	w.world.sayHello("0.0.0.0:80")
	clone.Join(specs.NetworkNamespace, w.container.path())
	clone.Restore(image)
	expect(t, clone.Exec(tryBoth), fixture.Result{Stdout: "hello\nrefused\n"})

	// This is what an update leaves that dies between saving a list and sending it.
	saveOnly := func(old, next string) {
		path := b.StateRoot + "/" + b.ID + "/sandbox.json"
		saved, list := fixture.ReadFile(t, path), `"egress":{"filtered":true,"allow":[%s]}`
		if !strings.Contains(saved, fmt.Sprintf(list, old)) {
			t.Fatalf("the saved state lacks %s: %s", old, saved)
		}
		fixture.WriteFile(t, path, strings.Replace(saved, fmt.Sprintf(list, old), fmt.Sprintf(list, next), 1), 0o600)
	}
	saveOnly(`"203.0.113.1"`, `"203.0.113.1:80"`)
	b.Must("update", "--allow-egress", "203.0.113.1:80", b.ID)
	expect(t, b.Exec("wget -qO- http://203.0.113.1:81/ 2>/dev/null || echo refused; "+tryBoth), fixture.Result{Stdout: "refused\nhello\nrefused\n"})

	saveOnly(`"203.0.113.1:80"`, "")
	sidecar := fixture.Shell(t, tryBoth)
	sidecar.StateRoot, sidecar.Flags = b.StateRoot, []string{"--allow-egress", "203.0.113.2"}
	sidecar.Join(specs.NetworkNamespace, fmt.Sprintf("/proc/%d/ns/net", monitor))
	expect(t, sidecar.Run(), fixture.Result{Stdout: "refused\nrefused\n"})
}
