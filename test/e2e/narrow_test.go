package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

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
	for list, want := range map[string]string{"web.test": "cannot check names", "http://web.test": "not a URL"} {
		if got := b.Call("update", "--allow-egress", list, b.ID); got.Status != 1 || !strings.Contains(got.Stderr, want) {
			t.Errorf("%s gave %v", list, got)
		}
	}
	b.Must("update", "--allow-egress", "203.0.113.1", "--allow-egress", "web6.test:81", "--pids-limit", "77", b.ID)
	expect(t, b.Exec(tryBoth+"; wget -qO- http://web6.test:81/; wget http://secret.test/ 2>&1 | grep -o 'bad address'; cat /sys/fs/cgroup/pids.max"),
		fixture.Result{Stdout: "hello\nrefused\nhello\nbad address\n77\n"})
	first.AwaitOutput("cut")
}

func TestANarrowerListHoldsForAPodsLaterContainers(t *testing.T) {
	const containerType = "io.kubernetes.cri.container-type"
	pod := fixture.Idle(t)
	pod.Spec.Annotations = map[string]string{containerType: "sandbox", "io.csbx.egress.allow": "203.0.113.0/24"}
	wire(t, pod, "10.0.0.1")
	pid := pod.Start().PID
	member := func(script string) *fixture.Bundle {
		b := fixture.Shell(t, script)
		b.StateRoot = pod.StateRoot
		b.Spec.Annotations = map[string]string{containerType: "container", "io.kubernetes.cri.sandbox-id": pod.ID}
		b.Join(specs.NetworkNamespace, fmt.Sprintf("/proc/%d/ns/net", pid))
		return b
	}
	early := member(tryBoth + "; exec sleep 86400")
	early.Start().AwaitOutput("hello\nhello\n")
	early.Must("update", "--allow-egress", "203.0.113.1:80", early.ID)
	expect(t, member(tryBoth).Run(), fixture.Result{Stdout: "hello\nrefused\n"})
	if saved := fixture.ReadFile(t, pod.StateRoot+"/"+pod.ID+"/sandbox.json"); !strings.Contains(saved, `"egress":{"filtered":true,"allow":["203.0.113.1:80"]}`) {
		t.Errorf("the saved state lacks the list: %s", saved)
	}
}
