package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/internal/fixture"
)

// abandon closes 1,100 requests that get no answer. An older one that is only
// half-closed gets its answer when a new one has come through.
const abandon = `
import socket as s
at = s.gethostbyname("web.test")
def get(path):
    conn = s.create_connection((at, 80), 120)
    conn.sendall(b"GET /%s HTTP/1.0\r\nHost: web.test\r\n\r\n" % path)
    return conn
patient = get(b"wait")
patient.shutdown(s.SHUT_WR)
for _ in range(1100): get(b"hang").close()
for conn in get(b"release"), patient: print(conn.makefile().read().split()[-1])
try: s.create_connection((at, 81))
except ConnectionRefusedError: print("refused")
`

// hangInside answers only a connection that says "?".
const hangInside = `
import socket as s
server, kept = s.create_server(("127.0.0.1", 8080), backlog=512), []
print("serving", flush=True)
while True:
    kept.append(server.accept()[0])
    if kept[-1].recv(1) == b"?": kept[-1].send(b"!")
`

func TestAServerThatHangsShutsNobodyOut(t *testing.T) {
	b := fixture.New(t, fixture.Busybox, "/usr/bin/python3", "-IS", "-c", hangInside)
	withHostsPrograms(t, b)
	b.AsPod(0).Spec.Annotations["io.csbx.egress.allow"] = "web.test"
	w := wireOnly(t, b, "10.0.0.1")
	w.world.serveNames("10.0.0.1:53", testHosts)
	w.world.sayHello("0.0.0.0:81")
	released := make(chan struct{})
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/release":
			close(released)
		case "/wait":
			<-released
		default:
			<-t.Context().Done()
		}
		_, _ = io.WriteString(w, r.URL.Path)
	})}
	w.world.serve(":80", server.Serve)
	b.Start().AwaitOutput("serving")

	t.Run("egress", func(t *testing.T) {
		b := b.In(t)
		expect(t, b.Call("exec", b.ID, "/usr/bin/python3", "-IS", "-c", abandon), fixture.Result{Stdout: "/release\n/wait\nrefused\n"})
		fixture.Eventually(t, "the report names the entry that is missing", func() bool {
			return t.Failed() || slices.Contains(eventsOf(t, b), fmt.Sprint(protocol.EventName, " web.test:81"))
		})
	})
	t.Run("port forwarding", func(t *testing.T) {
		send := func(text string) (conn net.Conn) {
			w.container.do(func() (err error) { conn, err = net.Dial("tcp", "127.0.0.1:8080"); return err })
			_, err := io.WriteString(conn, text)
			fixture.Check(t, err)
			return conn
		}
		for range 300 {
			fixture.Check(t, send(".").Close())
		}
		conn := send("?")
		defer conn.Close()
		fixture.Check(t, conn.SetDeadline(time.Now().Add(2*time.Minute)))
		if _, err := conn.Read(make([]byte, 1)); err != nil {
			t.Errorf("a new connection gave %v", err)
		}
	})
}
