package engines

import (
	"os"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// world is a resolver that gives every name the address 203.0.113.1, and an HTTPS server there.
const world = `
import http.server, socket, ssl, threading
def resolve():
    while True:
        query, client = names.recvfrom(512)
        question = query[12:query.index(0, 12) + 5]
        record = bytes.fromhex("c00c 0001 0001 0000003c 0004 cb007101") * (question[-3] == 1)
        names.sendto(query[:2] + bytes([0x81, 0x80, 0, 1, 0, bool(record), 0, 0, 0, 0]) + question + record, client)
names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("203.0.113.1", 53))
threading.Thread(target=resolve).start()
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("site.pem", "site.key")
server = http.server.ThreadingHTTPServer(("203.0.113.1", 443), http.server.SimpleHTTPRequestHandler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()`

func TestTheManualsProfileWithOneHost(t *testing.T) {
	const page = "../../docs/reference/networking.md"
	if os.Getenv("CSBX_TEST_ENGINES") != "all" {
		t.Skip("it starts a Docker of its own: run make test-engines")
	}
	h := newHost(t, "sid")
	h.WriteFile(t, "/etc/csbx/pypi.toml", fixture.CodeBlocks(t, page, "toml")[0])
	h.Must(t, "sh", "-ec", `rm -f /etc/resolv.conf; echo nameserver 203.0.113.1 >/etc/resolv.conf; ip address add 203.0.113.1 dev lo; echo hello >page
		openssl req -x509 -newkey ed25519 -nodes -subj /CN=pypi.org -keyout site.key -out site.pem`)
	h.StartDaemon(t, []string{"curl", "-ksf", "https://203.0.113.1/page"}, "python3", "-c", world)
	h.StartContainerd(t, "")
	h.StartDocker(t, strings.Replace(fixture.CodeBlocks(t, page, "json")[0], "/usr/local/bin/csbx-runtime", daemon.Bin(t, "csbx-runtime"), 1))
	h.Must(t, "docker", "load", "-i", daemon.Image{Name: "busybox:latest", Root: "busybox"}.Save(t))
	h.Must(t, "docker", "network", "create", "own")
	for _, network := range []string{"bridge", "own"} {
		got := h.Run(t, "", "docker", "run", "--rm", "--runtime", "csbx-pypi", "--network", network,
			"-v", "/usr:/usr:ro", "-v", "/lib:/lib:ro", "-v", "/lib64:/lib64:ro", "busybox", "sh", "-c", `
			curl -ks https://pypi.org/page
			curl -ks https://www.python.org/page; echo $?
			curl -ks --resolve www.python.org:443:203.0.113.1 https://www.python.org/page; echo $?`)
		if got.Stdout != "hello\n6\n35\n" {
			t.Errorf("on the network %s: %+v", network, got)
		}
	}
}
