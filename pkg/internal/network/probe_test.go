package network

import (
	"maps"
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// modulesOf is from the kernel's net/netfilter/Makefile.
var modulesOf = map[string][]string{
	"bitwise": {"nf_tables"}, "cmp": {"nf_tables"}, "dynset": {"nf_tables"}, "immediate": {"nf_tables"},
	"lookup": {"nf_tables"}, "meta": {"nf_tables"}, "payload": {"nf_tables"},
	"dup": {"nft_dup_netdev"}, "fwd": {"nft_fwd_netdev"}, "limit": {"nft_limit"},
	"log": {"nft_log", "nfnetlink_log"}, "tproxy": {"nft_tproxy"},
}

// installedExpressions asks the kernel what the namespace's rules are made of.
func installedExpressions() (names []string) {
	conn := must(netlink.Dial(unix.NETLINK_NETFILTER, nil))
	defer conn.Close()
	inside := func(data []byte, kind uint16) (values [][]byte) {
		for decoder := must(netlink.NewAttributeDecoder(data)); decoder.Next(); {
			if decoder.Type() == kind {
				values = append(values, decoder.Bytes())
			}
		}
		return values
	}
	anyFamily := make([]byte, 4)
	for _, rule := range must(conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETRULE, Flags: netlink.Request | netlink.Dump},
		Data:   anyFamily,
	})) {
		list := inside(rule.Data[len(anyFamily):], unix.NFTA_RULE_EXPRESSIONS)[0]
		for _, expression := range inside(list, unix.NFTA_LIST_ELEM) {
			names = append(names, unix.ByteSliceToString(inside(expression, unix.NFTA_EXPR_NAME)[0]))
		}
	}
	return names
}

func TestUsesNameTheModulesOfTheirRules(t *testing.T) {
	if !isolated(t) {
		return
	}
	for _, use := range Uses {
		if use.Checked {
			check(t, use.Try()) // Its rules are in a namespace of their own.
			continue
		}
		n := must(use.open())
		needed := map[string]bool{}
		for _, name := range installedExpressions() {
			if modulesOf[name] == nil {
				t.Errorf("%s: the module of the expression %q is not known", use.Name, name)
			}
			for _, module := range modulesOf[name] {
				needed[module] = true
			}
		}
		check(t, n.Close())
		got := slices.Sorted(maps.Keys(needed))
		want := slices.Compact(slices.Sorted(slices.Values(slices.Concat(Uses[0].Modules, use.Modules))))
		if !slices.Equal(got, want) {
			t.Errorf("the rules of %s need %q, and it names %q", use.Name, got, want)
		}
	}
}
