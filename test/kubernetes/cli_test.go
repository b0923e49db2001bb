package kubernetes

import (
	"fmt"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// TestPodThroughCommandLine makes a pod as containerd's stock shim would.
func TestPodThroughCommandLine(t *testing.T) {
	sandbox := fixture.Idle(t)
	sandbox.Spec.Annotations = map[string]string{
		"io.kubernetes.cri.container-type": "sandbox",
		"io.kubernetes.cri.sandbox-memory": fmt.Sprint(64 << 20),
	}
	pause := sandbox.Start()
	member := func(script string) *fixture.Bundle {
		b := fixture.Shell(t, script)
		b.StateRoot, b.Spec.Hostname = sandbox.StateRoot, ""
		b.Spec.Annotations = map[string]string{"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.sandbox-id": sandbox.ID}
		for kind, file := range map[specs.LinuxNamespaceType]string{specs.NetworkNamespace: "net", specs.IPCNamespace: "ipc", specs.UTSNamespace: "uts"} {
			b.Join(kind, fmt.Sprintf("/proc/%d/ns/%s", pause.PID, file))
		}
		return b
	}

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
