package engines

import (
	"fmt"
	"net"
	"os"
	"time"

	"github.com/csbx/csbx/test/internal/daemon"
)

func forwardedSocket(s *session) {
	const config = "/etc/csbx/config.toml"
	s.host.WriteFile(s.t, config, fmt.Sprintf("forward_sockets = [%q]\n", s.path("*.sock")))
	defer func() { s.check(os.Remove(s.host.Path(config))) }()
	server, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: s.path("listed.sock")})
	s.check(err)
	defer server.Close()
	s.check(os.Chmod(s.path("listed.sock"), 0o660))
	s.check(os.Chown(s.path("listed.sock"), 0, 77))

	s.startIdle(fmt.Sprintf("-v %s:/run/listed -v %s:/run/unlisted -v %s:/w", s.path("listed.sock"), s.listen("unlisted"), s.dir))
	s.execFacts("-u 5:77", []fact{
		{"stat -c '%F %a %u:%g' /run/listed", "socket 660 0:77"},
		{"probe dial /run/listed", "connected"},
		{"probe dial /w/listed.sock", "connected"},
	})
	s.execFacts("-u 5:5", []fact{{"probe dial /run/listed", "Permission denied"}})
	s.execFacts("", []fact{s.hostSocketFact("/run/unlisted")})
	s.check(server.SetDeadline(time.Now().Add(daemon.Patience())))
	for range 2 {
		conn, err := server.Accept()
		s.check(err)
		conn.Close()
	}
}
