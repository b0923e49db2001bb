package kubernetes

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// TestPodThroughCommandLine makes a pod as containerd's stock shim would.
func TestPodThroughCommandLine(t *testing.T) {
	sandbox := fixture.Idle(t).AsPod(64)
	sandbox.Start()
	member := func(script string) *fixture.Bundle { return fixture.Shell(t, script).InPod(sandbox, "ipc", "uts") }

	server := member(`(` + identity + `) >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; echo ready; exec sleep 86400`).Start()
	server.AwaitOutput("ready")
	client := member(`[ "$(wget -qO- http://127.0.0.1)" = "$(` + identity + `)" ] && hostname; exit 5`)
	if result := client.Run(); result.Status != 5 || result.Stdout != "sandbox\n" {
		t.Errorf("the client did not find the server in its own guest and namespaces: %v", result)
	}

	sandbox.Must("kill", sandbox.ID, "KILL")
	if result := server.Wait(); result.Status != 137 {
		t.Errorf("the server was not killed with its sandbox: %v", result)
	}
}
