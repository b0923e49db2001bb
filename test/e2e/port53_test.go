package e2e

import (
	"bytes"
	"os"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// nameServer binds port 53 of each wildcard address, with no SO_REUSEADDR. Then it
// asks itself there, and has the container's resolver look a name up.
const nameServer = `
import socket as s
for family, wildcard, localhost in (s.AF_INET, "0.0.0.0", "127.0.0.1"), (s.AF_INET6, "::", "::1"):
    for kind in s.SOCK_DGRAM, s.SOCK_STREAM:
        server = globals()[family, kind] = s.socket(family, kind)
        if family == s.AF_INET6: server.setsockopt(s.IPPROTO_IPV6, s.IPV6_V6ONLY, 1)
        server.bind((wildcard, 53))
        if kind == s.SOCK_STREAM: server.listen()
        with s.socket(family, kind) as client:
            client.connect((localhost, 53))
            client.send(b"ok")
            print((server.accept()[0] if kind == s.SOCK_STREAM else server).recv(2).decode())
try: print(s.gethostbyname("web.test"))
except OSError: print("unknown")
`

const servedFourWays = "ok\nok\nok\nok\n"

func TestANameServerCanBindPort53(t *testing.T) {
	for name, flags := range map[string][]string{"runc": nil, "csbx": nil, "csbx with a list": {"--allow-egress", "web.test"}} {
		t.Run(name, func(t *testing.T) {
			b := fixture.New(t, fixture.Busybox, "/usr/bin/python3", "-IS", "-c", nameServer)
			usual := *b.Spec.Process.Capabilities
			withHostsPrograms(t, b)
			b.Flags, b.Spec.Process.Capabilities = flags, &usual
			w := wireOnly(t, b, "127.0.0.11")
			// As Docker's resolver does, this one leaves port 53 free.
			w.container.serveNames("127.0.0.11:5353", testHosts)
			w.container.run("nft", "table ip docker { chain out { type nat hook output priority -100; ip daddr 127.0.0.11 udp dport 53 dnat to 127.0.0.11:5353; }; }")
			if name == "runc" {
				b.Program = "runc"
			}
			expect(t, b.Run(), fixture.Result{Stdout: servedFourWays + "203.0.113.1\n"})
		})
	}
	for name, c := range map[string]struct{ allow, want string }{"do": {"", "unknown\n"}, "do with a list": {"web.test", "203.0.113.1\n"}} {
		t.Run(name, func(t *testing.T) {
			b, host := fixture.Idle(t), newNetns(t)
			host.serveNames("127.0.0.53:53", testHosts)
			fixture.WriteFile(t, b.Dir+"/resolv.conf", "nameserver 127.0.0.53\n", 0o644)
			if c.allow != "" {
				b.Flags = []string{"--allow-egress", c.allow}
			}
			var output bytes.Buffer
			cmd := b.Command("do", "--name", b.ID, "--user", "0", "python3", "-IS", "-c", nameServer)
			cmd.Path, cmd.Args = "/usr/bin/unshare", append([]string{"unshare", "--mount", "sh", "-ec", `mount --bind resolv.conf /etc/resolv.conf; exec "$@"`, "sh"}, cmd.Args...)
			cmd.Stdout, cmd.Stderr = &output, os.Stderr
			host.do(func() error { _ = cmd.Run(); return nil })
			if output.String() != servedFourWays+c.want {
				t.Errorf("do printed %q", &output)
			}
		})
	}
}
