package firecracker

import (
	"bufio"
	"io"
	"net"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestAnOldFirecrackerIsRefused(t *testing.T) {
	for version, taken := range map[string]bool{
		"1.16.1": true, "v1.17.0-dev": true, "2.0.0": true, "1.16.0": false, "1.9.20": false, "": false, "new": false,
	} {
		if err := CheckVersion(version); (err == nil) != taken {
			t.Errorf("%q: %v", version, err)
		}
	}
}

func TestOpenPortLeavesTheGuestsBytes(t *testing.T) {
	host, vmm := net.Pipe()
	go func() {
		defer vmm.Close()
		if request, _ := bufio.NewReader(vmm).ReadString('\n'); request == "CONNECT 2\n" {
			_, _ = io.WriteString(vmm, "OK 1073741824\nguest")
		}
	}()
	if err := openPort(t.Context(), host, protocol.PortFiles); err != nil {
		t.Fatal(err)
	}
	if rest, _ := io.ReadAll(host); string(rest) != "guest" {
		t.Errorf("the stream goes on with %q", rest)
	}
}
