package network

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/miekg/dns"
	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/egress"
)

const (
	// udpSize is the longest answer that needs no fragments on any link.
	udpSize = 1232
	// maxAliases bounds a chain of CNAME records.
	maxAliases = 16
)

// nameFilter answers queries under an egress policy.
type nameFilter struct {
	policy *egress.Policy
	// ask puts a query to the resolver.
	ask func(*dns.Msg) (*dns.Msg, error)
	// open lets the guest reach the addresses of a name.
	open func(egress.Name, []netip.Addr) error
}

// outcome is how a query ends.
type outcome struct {
	answer []byte
	// denied describes what the policy denied, if anything.
	denied string
}

// answer returns an error only for bytes that are no query at all.
func (f nameFilter) answer(packed []byte, tcp bool) (outcome, error) {
	var query dns.Msg
	if err := query.Unpack(packed); err != nil {
		return outcome{}, fmt.Errorf("malformed query: %w", err)
	}
	if query.Response {
		return outcome{}, errors.New("an answer came in place of a query")
	}
	reply, denied := f.decide(&query)
	size := dns.MinMsgSize
	if extension := query.IsEdns0(); extension != nil {
		size = min(int(extension.UDPSize()), udpSize)
		reply.SetEdns0(udpSize, false)
	}
	if tcp {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	answer, err := reply.Pack()
	return outcome{answer, denied}, err
}

func (f nameFilter) decide(query *dns.Msg) (reply *dns.Msg, denied string) {
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 || query.Question[0].Qclass != dns.ClassINET {
		return replyTo(query, dns.RcodeRefused), ""
	}
	question := query.Question[0]
	name, err := egress.ParseName(question.Name)
	if err != nil {
		return replyTo(query, dns.RcodeNameError), question.Name
	}
	if len(f.policy.Ports(name)) == 0 {
		// Any other failure would stop a client short in its search list.
		return replyTo(query, dns.RcodeNameError), string(name)
	}
	if question.Qtype != dns.TypeA && question.Qtype != dns.TypeAAAA {
		return replyTo(query, dns.RcodeSuccess), ""
	}

	// A new query leaves the guest no bits to fill but the name's own: not
	// the ID, the flags, the letters' case or an extra record.
	upstream := func() *dns.Msg { return new(dns.Msg).SetQuestion(string(name)+".", question.Qtype) }
	response, err := f.ask(upstream().SetEdns0(udpSize, false))
	if rejectsEDNS(response) {
		response, err = f.ask(upstream())
	}
	if err != nil || response.Rcode != dns.RcodeSuccess && response.Rcode != dns.RcodeNameError {
		return replyTo(query, dns.RcodeServerFailure), ""
	}
	reply = replyTo(query, response.Rcode)
	var accepted []netip.Addr
	for _, record := range addressRecords(response, upstream().Question[0]) {
		address := addressIn(record)
		if !f.policy.AcceptsAnswer(address) {
			denied = fmt.Sprintf("%s (its address %s is not public, and must be allowed too)", name, address)
			continue
		}
		accepted = append(accepted, address)
		// Aliases are left out, since a query for one would be denied.
		record.Header().Name = question.Name
		reply.Answer = append(reply.Answer, record)
	}
	if err := f.open(name, accepted); err != nil {
		logrus.WithError(err).Debugf("cannot open the addresses of %s", name)
		return replyTo(query, dns.RcodeServerFailure), fmt.Sprintf("%s (%v)", name, err)
	}
	return reply, denied
}

// rejectsEDNS reports whether a response, which may be nil or only partly read, is
// how a server that does not know EDNS fails (RFC 6891, section 7).
func rejectsEDNS(response *dns.Msg) bool {
	if response == nil {
		return false
	}
	switch response.Rcode {
	case dns.RcodeFormatError, dns.RcodeNotImplemented, dns.RcodeBadVers:
		return true
	case dns.RcodeServerFailure, dns.RcodeRefused:
		return response.IsEdns0() == nil
	}
	return false
}

func replyTo(query *dns.Msg, code int) *dns.Msg {
	reply := new(dns.Msg).SetRcode(query, code)
	reply.RecursionAvailable = true
	return reply
}

// addressRecords returns the records that answer question, through any
// aliases. A response may hold others, which nobody asked for.
func addressRecords(response *dns.Msg, question dns.Question) []dns.RR {
	owner := question.Name
	for range maxAliases {
		var records []dns.RR
		var target string
		for _, record := range response.Answer {
			if !strings.EqualFold(record.Header().Name, owner) {
				continue
			}
			if alias, ok := record.(*dns.CNAME); ok {
				target = alias.Target
			} else if record.Header().Rrtype == question.Qtype && addressIn(record).IsValid() {
				records = append(records, record)
			}
		}
		if target == "" || len(records) > 0 {
			return records
		}
		owner = target
	}
	return nil
}

func addressIn(record dns.RR) (address netip.Addr) {
	switch record := record.(type) {
	case *dns.A:
		address, _ = netip.AddrFromSlice(record.A.To4())
	case *dns.AAAA:
		address, _ = netip.AddrFromSlice(record.AAAA)
	}
	return address
}
