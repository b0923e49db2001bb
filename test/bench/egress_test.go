package bench

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/miekg/dns"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

const downloadMiB = 256

// serveSite makes site.test of the test's own namespace, with a resolver that says so.
func serveSite(b *testing.B) (stop func()) {
	listener, err := net.Listen("tcp", "192.0.2.1:80")
	fixture.Check(b, err)
	queries, err := net.ListenPacket("udp", "192.0.2.1:53")
	fixture.Check(b, err)
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", strconv.Itoa(downloadMiB<<20))
			block := make([]byte, 1<<20)
			for range downloadMiB {
				_, _ = w.Write(block)
			}
		}))
	}()
	go func() {
		_ = dns.ActivateAndServe(nil, queries, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			reply := new(dns.Msg).SetReply(query)
			if record, _ := dns.NewRR("site.test. A 192.0.2.1"); query.Question[0].Qtype == dns.TypeA {
				reply.Answer = []dns.RR{record}
			}
			_ = w.WriteMsg(reply)
		}))
	}()
	return func() { listener.Close(); queries.Close() }
}

// download returns the speed at which a container fetches from site.test.
func download(b *testing.B, s subject) float64 {
	namespace, unplug := plug(b)
	defer unplug()
	defer serveSite(b)()
	// Only a whole download has that many blocks.
	bundle := fixture.New(b, fixture.GCC, "bash", "-c", "exec 3<>/dev/tcp/site.test/80; "+timed(fmt.Sprintf(
		`printf 'GET / HTTP/1.0\r\nHost: site.test\r\n\r\n' >&3; dd bs=1M iflag=fullblock of=/dev/null <&3 2>&1 | grep '^%d+1 records in'`, downloadMiB)))
	s.apply(bundle)
	bundle.Join(specs.NetworkNamespace, namespace)
	resolvConf := filepath.Join(bundle.Dir, "resolv.conf")
	fixture.WriteFile(b, resolvConf, "nameserver 192.0.2.1\n", 0o644)
	bundle.Bind(resolvConf, "/etc/resolv.conf")
	return downloadMiB / seconds(b, bundle.Run())
}

func BenchmarkEgress(b *testing.B) {
	heading(b, fmt.Sprintf("A download over HTTP, %d MiB", downloadMiB))
	unfiltered, checked := csbx("with no egress list"), csbx("through the check of its name", "--allow-egress", "site.test")
	samples := inRounds(runs(5), func() float64 { return download(b, unfiltered) }, func() float64 { return download(b, checked) })
	base := row(unfiltered.name, "MiB/s", samples[0])
	atLeast("checked / unfiltered", row(checked.name, "MiB/s", samples[1])/base, 0.7)
}
