package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"kernel.org/pub/linux/libs/security/libcap/cap"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/internal/fixture"
)

// clients starts a script. The other site's name leads to the shared address,
// as root can always arrange.
const clients = `cd /tmp; export HOME=/tmp PATH=/usr/bin:/bin
	echo 203.0.113.1 other.test >>/etc/hosts
`

// Each curl makes all of its attempts in one process, which is slow to start.
const (
	curlScript = `for v in 4 6; do
		case $v in 4) at=203.0.113.1 ;; 6) at=[2001:db8::1] ;; esac
		set -- -$v -sfg -w '%{exitcode} %{num_connects}\n'
		curl "$@" https://one.test/page -: "$@" --resolve other.test:443:$at https://other.test/page -: "$@" -k https://$at/page \
			-: "$@" -H Host: http://one.test/page -: "$@" -H 'Host: other.test' http://one.test/page \
			-: "$@" http://one.test/page http://one.test/page -: "$@" -H 'Host: other.test' http://one.test/page
	done
`
	// The last is sent on the connection before it, and again on a new one.
	curlOutput = "hello\n0 1\n35 1\n35 1\n22 1\n22 1\nhello\n0 1\nhello\n0 0\n22 1\n"

	toolsScript = `git clone -q https://one.test/repo && cat repo/page
	git ls-remote https://other.test/repo 2>/dev/null || echo git was refused

	mkdir -p apt/lists/partial; printf 'deb [trusted=yes] http://%s.test/ ./\n' one other >apt/sources.list
	apt-get -o Dir::Etc=/tmp/apt -o Dir::State=/tmp/apt -o Dir::Cache=/tmp/apt -o Dir::State::status=/dev/null -o APT::Sandbox::User=root \
		-o Acquire::Retries=0 update 2>/dev/null | grep -m1 -o '403  Forbidden'
	cat apt/lists/*Packages | head -1; ls apt/lists | grep other

	python3 -m pip download --isolated --no-deps --no-cache-dir --disable-pip-version-check --retries 0 --timeout 600 \
		--cert /etc/ssl/certs/ca-certificates.crt -i https://other.test/simple --extra-index-url https://one.test/simple demo >pip.log 2>&1
	grep -o 'Could not fetch URL https://other' pip.log; ls *.whl || cat pip.log
`
	toolsOutput = "hello\ngit was refused\n403  Forbidden\nPackage: demo\nCould not fetch URL https://other\ndemo-1-py3-none-any.whl\n"
)

// withHostsPrograms makes a busybox bundle privileged, and gives it the host's /usr.
func withHostsPrograms(t *testing.T, b *fixture.Bundle) {
	b.Bind("/usr", "/usr", "ro")
	b.Bind("/etc/alternatives", "/etc/alternatives", "ro")
	for _, name := range []string{"lib", "lib64"} {
		fixture.Check(t, os.Symlink("usr/"+name, filepath.Join(b.Rootfs, name)))
	}
	for value := range cap.Value(cap.CHECKPOINT_RESTORE + 1) {
		b.Grant(strings.ToUpper(value.String()))
	}
	b.Spec.Linux.Seccomp, b.Spec.Linux.MaskedPaths, b.Spec.Linux.ReadonlyPaths = nil, nil, nil
	b.Spec.Linux.Resources.Devices = []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}
}

// awaitCut starts two connections that only wait, and ends when both have been cut.
const awaitCut = `(curl -sN https://one.test/wait; echo cut $?) & (curl -sN telnet://one.test:22 </dev/null; echo cut) & wait`

// emptyTheList empties the list of a sandbox that may reach one.test.
func emptyTheList(t *testing.T, b *fixture.Bundle) {
	if t.Failed() {
		t.FailNow() // The waits below would be in vain.
	}
	waiting := b.Detach("exec", "--detach", b.ID, "sh", "-c", awaitCut)
	waiting.AwaitOutput("waiting")
	waiting.AwaitOutput("greeting")
	fixture.ExpectFailure(t, b.Call("update", "--allow-egress", "other.test", b.ID), 1, `"other.test" would widen`)
	b.Must("update", "--allow-egress", "one.test:443", b.ID)
	waiting.AwaitOutput("cut\n")
	if printed := fixture.ReadFile(t, waiting.StdoutPath); strings.Count(printed, "cut") != 1 {
		t.Errorf("a connection that is still allowed was cut: %s", printed)
	}
	b.Must("update", "--allow-egress", "", b.ID)
	if got := waiting.Wait(); !strings.HasSuffix(got.Stdout, "cut 56\n") {
		t.Errorf("got %v, want curl's status for a reset", got)
	}
	expect(t, b.Exec(`curl -s -w '%{exitcode}\n' https://one.test/page -: -s -w '%{exitcode}\n' --resolve one.test:443:203.0.113.1 https://one.test/page || true`),
		fixture.Result{Stdout: "6\n7\n"})
}

func proxysPeakKiB(t *testing.T, b *fixture.Bundle) (peak int) {
	for _, pid := range b.HostPIDs() {
		if command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); bytes.HasPrefix(command, []byte("csbx-egress-proxy")) {
			_, rest, _ := strings.Cut(fixture.ReadFile(t, fmt.Sprintf("/proc/%d/status", pid)), "VmHWM:")
			_, err := fmt.Sscan(rest, &peak)
			fixture.Check(t, err)
			t.Logf("the egress proxy peaked at %d KiB", peak)
			return peak
		}
	}
	t.Fatal("there is no egress proxy")
	return 0
}

func TestEgressIsBoundToTheName(t *testing.T) {
	b := fixture.Idle(t)
	withHostsPrograms(t, b)
	b.Flags = []string{"--allow-egress", "one.test", "--allow-egress", "one.test:22"}
	w := wireOnly(t, b, "10.0.0.1")
	w.world.serveNames("10.0.0.1:53", sitesZone)
	s := serveSites(t, w.world)
	b.Bind(s.certificates, "/etc/ssl/certs", "ro")
	b.Start()

	expect(t, b.Exec(clients+curlScript+toolsScript), fixture.Result{Stdout: curlOutput + curlOutput + toolsOutput})
	expect(t, b.Exec(`bash -ec 'for i in {1..1000}; do exec {fd}<>/dev/tcp/203.0.113.1/443; printf "\26\3\1\77\0" >&$fd; done
		curl -s https://one.test/page'`), fixture.Result{Stdout: "hello\n"})
	if peak := proxysPeakKiB(t, b); peak > 96<<10 {
		t.Errorf("1,000 unfinished ClientHellos took the egress proxy to %d KiB", peak)
	}
	emptyTheList(t, b)
	s.expectOnlyOne(t)
	expectEvents(t, b,
		protocol.Event{Kind: protocol.EventName, Detail: "other.test", Command: "curl"},
		protocol.Event{Kind: protocol.EventAddress, Detail: "[2001:db8::1]:443", Command: "curl"})
	b.Must("delete", "--force", b.ID)
	if links := w.container.ip("link"); strings.Contains(links, "csbx") {
		t.Errorf("a device outlived its sandbox:\n%s", links)
	}
}

// The host is a namespace of the test's, with files of the test's in /etc.
func TestEgressOfDo(t *testing.T) {
	b, host := fixture.Idle(t), newNetns(t)
	host.ip("address add 203.0.113.1 dev lo", "address add 2001:db8::1 dev lo nodad", "address add 10.0.0.1 dev lo")
	host.serveNames("127.0.0.53:53", sitesZone)
	host.sayHello("10.0.0.1:80", "127.0.0.1:80")
	s := serveSites(t, host)
	fixture.WriteFile(t, b.Dir+"/resolv.conf", "search secret.test\nnameserver 127.0.0.53\n", 0o644)
	fixture.WriteFile(t, b.Dir+"/online.toml", "extends = 'c-build'\n[network]\nallow = ['one.test', 'one.test:22']\n", 0o644)
	describeHost := func() string {
		return host.ip("link", "address", "rule", "route show table all") + host.run("nft", "list", "ruleset")
	}
	before := describeHost()

	var output bytes.Buffer
	cmd := b.Command("do", "--detach", "--name", b.ID, "--user", "0", "--profile", "online.toml", "--allow-egress", "near.test", "sleep", "86400")
	cmd.Path, cmd.Args = "/usr/bin/unshare", append([]string{"unshare", "--mount", "sh", "-ec",
		`mount --bind resolv.conf /etc/resolv.conf; mount --bind "$0" /etc/ssl/certs; exec "$@"`, s.certificates}, cmd.Args...)
	cmd.Stdout, cmd.Stderr = &output, &output
	host.do(func() error { _ = cmd.Run(); return nil })
	if output.String() != b.ID+"\n" {
		t.Fatalf("do printed %q", &output)
	}

	script, want := clients+curlScript, curlOutput+curlOutput
	if fixture.Stress() {
		script, want = script+toolsScript, want+toolsOutput
	}
	expect(t, b.Exec(script+`cat /etc/resolv.conf; touch /etc/ssl/certs/mine 2>/dev/null || echo read-only
		for host in near.test 10.0.0.1 127.0.0.1; do curl -s http://$host/; echo $?; done`),
		fixture.Result{Stdout: want + "nameserver 127.0.0.53\nread-only\n6\n7\n7\n"})
	fixture.Expect(t, "the host's network", describeHost(), before)
	emptyTheList(t, b)
	s.expectOnlyOne(t)
	expectEvents(t, b,
		protocol.Event{Kind: protocol.EventName, Detail: "other.test", Command: "curl"},
		protocol.Event{Kind: protocol.EventAddress, Detail: "10.0.0.1:80", Command: "curl"})
}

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
