package engines

import "strings"

// inbound serves from under a profile, to the host and to nobody else.
func inbound(s *session) {
	const address, gateway = "10.79.0.10", "10.79.0.1"
	s.must("network create --subnet 10.79.0.0/24 shared")
	s.startServer("main", "--runtime csbx-c-build --network shared --ip "+address+" -p 127.0.0.1:8079:80")
	for _, url := range []string{"http://127.0.0.1:8079", "http://" + address} {
		s.want(url+" from the host", s.fetch(url), "served")
	}
	neighbour := s.try("run --rm --runtime runc --network shared", busybox, "wget", "-qO-", "http://"+address)
	s.wantMatch("a neighbour", neighbour.Stderr, "Connection refused")

	s.startServer("host", "--runtime runc --network host")
	s.want("the host's own server", s.fetch("http://"+gateway), "served")
	s.wantMatch("the guest's request to it", s.sh("wget -qO- http://"+gateway+" 2>&1 || true"), "Connection refused")
	s.must("stop main")
	report := s.host.Must(s.t, "csbx-runtime", "report", s.inspect("main", "{{.Id}}"))
	s.want("denied addresses in the report", strings.Count(report, `"kind": "denied-address"`), 1)
}
