package engines

import "strings"

// serve answers HTTP on port 80, over IPv4 and IPv6, with the text "served".
const serve = `mkdir /www; echo served >/www/index.html; httpd -p 80 -h /www; ` + idle

func (s *session) startServer(name, flags string) {
	s.t.Helper()
	s.must("run -d --name "+name+" "+flags, busybox, "sh", "-c", serve)
	s.waitFor("the server's log", "ready", func() string { return s.must("logs", name) })
}

// fetch gets a page from the host's side.
func (s *session) fetch(url string) string {
	result := s.host.Run(s.t, "", "timeout", "5", "busybox", "wget", "-qO-", url)
	return strings.TrimSpace(result.Stdout + result.Stderr)
}

func networks(s *session) {
	s.must("network create --subnet 10.77.0.0/24 --ipv6 --subnet fd77::/64 dual")
	s.startServer("web", "--network dual --ip 10.77.0.10 --ip6 fd77::10 -p 8080:80")
	for _, url := range []string{"http://10.77.0.10", "http://127.0.0.1:8080", "http://192.0.2.1:8080", "http://[fd77::10]"} {
		s.waitFor(url+" from the host", "served", func() string { return s.fetch(url) })
	}

	facts := []fact{
		{"ip route | grep ^default | cut -d' ' -f1-5", "default via 10.77.0.1 dev eth0"},
		{"ip -6 route | grep ^default | cut -d' ' -f1-5", ""},
		{"ip -o address show eth0 | awk '/global/ { print $4 }'", "10.77.0.11/24\nfd77::11/64"},
		{"cat /sys/class/net/eth0/address /sys/class/net/eth0/mtu", "02:00:00:00:00:11\n1500"},
		{"grep nameserver /etc/resolv.conf", ""},
		{"wget -qO- http://10.77.0.10", "served"},
		// A new IPv6 address is unusable until it has proved unique.
		{"for i in $(seq 50); do wget -qO- http://[fd77::10] 2>/dev/null && break; sleep 0.2; done", "served"},
		// The engine's resolver leaves port 53 to the container.
		{"httpd -p 53 && echo bound", "bound"},
		{"wget -qO- http://web", "served"},
		{"ping -c 1 -W 30 10.77.0.1 >/dev/null 2>&1; echo $?", ""},
	}
	if s.client != "nerdctl" { // It has no resolver, and writes names to /etc/hosts.
		facts = append(facts, fact{"nslookup -type=a web. | grep -o 10.77.0.10", "10.77.0.10"})
	}
	s.runFacts("--network dual --ip 10.77.0.11 --ip6 fd77::11 --mac-address 02:00:00:00:00:11", facts)
}

func severalNetworks(s *session) {
	s.must("network create --subnet 10.78.1.0/24 one")
	s.must("network create --subnet 10.78.2.0/24 two")
	s.must("network create --subnet 10.78.3.0/24 three")
	s.must("create --name main --network one --ip 10.78.1.10", busybox, "sh", "-c", serve)
	s.must("network connect --ip 10.78.2.10 two main")
	s.must("start main")
	for _, url := range []string{"http://10.78.1.10", "http://10.78.2.10"} {
		s.waitFor(url, "served", func() string { return s.fetch(url) })
	}

	addresses := func() string { return s.sh(`ip -o -4 address | awk '/global/ { print $4 }' | sort | xargs`) }
	s.must("network connect --ip 10.78.3.10 three main")
	s.waitFor("a network connected later", "served", func() string { return s.fetch("http://10.78.3.10") })
	s.must("network disconnect two main")
	s.waitFor("the addresses", "10.78.1.10/24 10.78.3.10/24", addresses)
}
