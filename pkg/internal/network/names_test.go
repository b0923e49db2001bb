package network

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

// recorder stands for the resolver and the rules. No packet is sent.
type recorder struct {
	records []string
	asked   []*dns.Msg
	opened  []string
	// failure is what opening an address fails with.
	failure error
}

func (r *recorder) filter() nameFilter {
	policy := must(egress.Parse([]string{"one.test:443", "*.many.test", "10.0.0.1:22"}))
	return nameFilter{
		policy: policy,
		ask: func(query *dns.Msg) (*dns.Msg, error) {
			r.asked = append(r.asked, query)
			if r.records == nil {
				return nil, errors.New("no answer")
			}
			reply := new(dns.Msg).SetReply(query)
			for _, text := range r.records {
				reply.Answer = append(reply.Answer, must(dns.NewRR(text)))
			}
			return reply, nil
		},
		open: func(name egress.Name, addresses []netip.Addr) error {
			for _, address := range addresses {
				r.opened = append(r.opened, fmt.Sprint(address, policy.Ports(name)))
			}
			return r.failure
		},
	}
}

func (r *recorder) answer(t *testing.T, query *dns.Msg, tcp bool) (reply dns.Msg, denied string) {
	t.Helper()
	result := must(r.filter().answer(must(query.Pack()), tcp))
	check(t, reply.Unpack(result.answer))
	if reply.Id != query.Id || !slices.Equal(reply.Question, query.Question) {
		t.Errorf("%v does not answer %v", &reply, query)
	}
	return reply, result.denied
}

func TestNameFilter(t *testing.T) {
	for _, test := range []struct {
		about, name string
		kind        uint16
		records     []string
		asks        bool
		code        int
		opened      []string
		denied      string
	}{
		{about: "allowed", name: "One.Test.", records: []string{"one.test. A 192.0.2.1"}, asks: true, opened: []string{"192.0.2.1 [443]"}},
		{
			about: "wildcard", name: "a.many.test.", kind: dns.TypeAAAA, records: []string{"a.many.test. AAAA 2001:db8::1"},
			asks: true, opened: []string{"2001:db8::1 [80 443]"},
		},
		{
			about: "alias, and a record that nobody asked for", name: "one.test.",
			records: []string{"cdn.test. A 192.0.2.2", "one.test. CNAME CDN.test.", "other.test. A 192.0.2.3"},
			asks:    true, opened: []string{"192.0.2.2 [443]"},
		},
		{about: "alias loop", name: "one.test.", records: []string{"one.test. CNAME one.test."}, asks: true},
		{about: "metadata address", name: "one.test.", records: []string{"one.test. A 169.254.169.254"}, asks: true, denied: "one.test (its address 169.254.169.254 "},
		{
			about: "private addresses, one listed", name: "one.test.", records: []string{"one.test. A 10.0.0.1", "one.test. A 10.0.0.2"},
			asks: true, opened: []string{"10.0.0.1 [443]"}, denied: "one.test (its address 10.0.0.2 ",
		},
		{about: "resolver down", name: "one.test.", asks: true, code: dns.RcodeServerFailure},
		{about: "other type", name: "one.test.", kind: dns.TypeTXT},
		{about: "other name", name: "Two.test.", code: dns.RcodeNameError, denied: "two.test"},
		{about: "dot within a label", name: `evil\.many.test.`, code: dns.RcodeNameError, denied: `evil\.many.test.`},
		{about: "NUL within a label", name: `evil.test\000.many.test.`, code: dns.RcodeNameError, denied: `evil.test\000`},
		{about: "root", name: ".", code: dns.RcodeNameError, denied: "."},
	} {
		t.Run(test.about, func(t *testing.T) {
			r := recorder{records: test.records}
			reply, denied := r.answer(t, new(dns.Msg).SetQuestion(test.name, max(test.kind, dns.TypeA)), false)
			if (len(r.asked) > 0) != test.asks || reply.Rcode != test.code || !slices.Equal(r.opened, test.opened) ||
				!strings.HasPrefix(denied, test.denied) || (denied == "") != (test.denied == "") || len(reply.Answer) != len(test.opened) {
				t.Fatalf("asked %v, opened %v, denied %q, and answered %v", r.asked, r.opened, denied, &reply)
			}
			for _, record := range reply.Answer {
				if record.Header().Name != test.name {
					t.Errorf("%v is not about the name that was asked for", record)
				}
			}
		})
	}
}

// isPlain reports whether a query holds nothing but a name in lower case and
// the type of an address.
func isPlain(query *dns.Msg) bool {
	question := query.Question[0]
	plain := new(dns.Msg).SetQuestion(strings.ToLower(question.Name), question.Qtype).SetEdns0(udpSize, false)
	plain.Id = query.Id
	return reflect.DeepEqual(query, plain) && (question.Qtype == dns.TypeA || question.Qtype == dns.TypeAAAA)
}

func loadedQuery() *dns.Msg {
	query := new(dns.Msg).SetQuestion("oNe.TeSt.", dns.TypeA).SetEdns0(4096, true)
	query.CheckingDisabled = true
	query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: 65001, Data: []byte("secret")}}
	query.Ns = []dns.RR{must(dns.NewRR(`secret.test. TXT "secret"`))}
	return query
}

func TestNothingRidesAlong(t *testing.T) {
	r := recorder{records: []string{}}
	for range 8 {
		query := loadedQuery()
		query.Id = 7
		r.answer(t, query, false)
	}
	if len(r.asked) != 8 || !isPlain(r.asked[0]) || !slices.ContainsFunc(r.asked, func(q *dns.Msg) bool { return q.Id != 7 }) {
		t.Errorf("the resolver was asked %v", r.asked)
	}
}

func TestAnswerWaitsForItsRules(t *testing.T) {
	r := recorder{records: []string{"one.test. A 192.0.2.1"}, failure: errors.New("full")}
	if reply, denied := r.answer(t, loadedQuery(), false); reply.Rcode != dns.RcodeServerFailure || len(reply.Answer) > 0 || denied == "" {
		t.Errorf("an address that is not open gave %v, %q", &reply, denied)
	}
}

func TestLongAnswerFitsItsTransport(t *testing.T) {
	var r recorder
	for i := range 100 {
		r.records = append(r.records, fmt.Sprint("one.test. A 192.0.2.", i))
	}
	for _, tcp := range []bool{false, true} {
		if reply, _ := r.answer(t, loadedQuery(), tcp); reply.Truncated == tcp || (len(reply.Answer) == 100) != tcp {
			t.Errorf("with TCP %t came %d records, truncated %t", tcp, len(reply.Answer), reply.Truncated)
		}
	}
}

func TestRelayed(t *testing.T) {
	for _, test := range []struct {
		listed   string
		filtered bool
		want     string
	}{
		{"", false, "[]"},
		{"127.0.0.11 192.0.2.53 127.0.0.1 ::1 0.0.0.0 127.0.0.11", false, "[127.0.0.11]"},
		{"", true, "[127.0.0.1]"},
		{"127.0.0.11 ::ffff:192.0.2.53 2001:db8::53 0.0.0.0", true, "[127.0.0.11 192.0.2.53 2001:db8::53 127.0.0.1]"},
	} {
		var listed []netip.Addr
		for text := range strings.FieldsSeq(test.listed) {
			listed = append(listed, netip.MustParseAddr(text))
		}
		if got := fmt.Sprint(relayed(listed, test.filtered)); got != test.want {
			t.Errorf("of %q, filtered %t, the guest relays %s, want %s", test.listed, test.filtered, got, test.want)
		}
	}
}

func TestDenialsAreBounded(t *testing.T) {
	d := denials{report: func(protocol.Event) {}}
	count := 0
	for i := range 4 * maxDenials {
		if d.isNew(protocol.EventName, fmt.Sprint(i/2)) {
			count++
		}
	}
	if count != maxDenials || !d.isNew(protocol.EventAddress, "0") {
		t.Errorf("%d names were reported, or they crowded out an address", count)
	}
}

func TestParseDenied(t *testing.T) {
	frames := forbiddenFrames()
	for name, want := range map[string]string{
		"other host":      "203.0.113.3:80",
		"other IPv6 host": "[2001:db8::3]:80",
		"IP options":      "203.0.113.1:80",
		"later fragment":  "203.0.113.1",
		"routing header":  "[2001:db8::1]",
		"tunnel":          "203.0.113.2",
		"cut short":       "",
	} {
		if got, ok := parseDenied(frames[name][14:]); ok != (want != "") || ok && got.to.String() != want {
			t.Errorf("%s: got %v, %t, want %q", name, got.to, ok, want)
		}
	}
}

func FuzzDNS(f *testing.F) {
	f.Add(must(loadedQuery().Pack()), false)
	f.Add(must(new(dns.Msg).SetQuestion("a.many.test.", dns.TypeAAAA).Pack()), true)
	f.Add(must(new(dns.Msg).SetQuestion("two.test.", dns.TypeANY).Pack()), false)
	f.Fuzz(func(t *testing.T, query []byte, tcp bool) {
		r := recorder{records: []string{"one.test. A 192.0.2.1", "one.test. A 127.0.0.1"}}
		result, err := r.filter().answer(query, tcp)
		for _, asked := range r.asked {
			labels := dns.SplitDomainName(asked.Question[0].Name)
			below := len(labels) > 2 && slices.Equal(labels[len(labels)-2:], []string{"many", "test"})
			if !isPlain(asked) || !below && !slices.Equal(labels, []string{"one", "test"}) {
				t.Fatalf("the resolver was asked %v", asked)
			}
		}
		if len(r.opened) > 0 && !slices.Equal(r.opened, []string{"192.0.2.1 [443]"}) {
			t.Fatalf("opened %v", r.opened)
		}
		if err == nil && (new(dns.Msg).Unpack(result.answer) != nil || !tcp && len(result.answer) > udpSize) {
			t.Fatalf("the answer is malformed or too long: %x", result.answer)
		}
	})
}

func FuzzDeniedPacket(f *testing.F) {
	for _, frame := range forbiddenFrames() {
		f.Add(frame[14:])
	}
	f.Add(ipFrame("10.0.0.2", "192.0.2.1", unix.IPPROTO_TCP, []byte{13: tcpSYN, 19: 0}, nil)[14:])
	f.Fuzz(func(t *testing.T, packet []byte) {
		denied, ok := parseDenied(packet)
		if !ok {
			return
		}
		if _, err := egress.Parse([]string{denied.to.String()}); err != nil && !netip.AddrPort(denied.to).Addr().Is4In6() {
			t.Fatalf("the report is no entry that would allow it: %v", err)
		}
		if refusal, ok := parseDenied(denied.refusal()); !ok || netip.AddrPort(refusal.to).Addr() != denied.from {
			t.Fatalf("the refusal does not go to the sender: %x", refusal.whole)
		}
	})
}
