package modules

import (
	"slices"
	"testing"
)

var sample = index{
	aliases: `# Aliases extracted from modules themselves.
alias rtnl-link-veth veth
alias block-major-7-* loop
alias crypto-crc32c crc32c_intel
alias crypto-crc32c crc32c_generic
alias usb:v[0-9]p* stick
alias veth other
`,
	dependencies: `kernel/drivers/net/veth.ko.xz:
kernel/arch/crc32c-intel.ko.xz:
kernel/net/xt_nat.ko.xz: kernel/net/nf_nat.ko.xz kernel/net/x_tables.ko.xz kernel/lib/libcrc32c.ko.xz
`,
}

func TestNamesAndAliasesLeadToModules(t *testing.T) {
	for name, want := range map[string][]string{
		"veth":             {"veth"},
		"xt-nat":           {"xt_nat"},
		"crc32c_intel":     {"crc32c_intel"},
		"rtnl-link-veth":   {"veth"},
		"rtnl_link_veth":   {"veth"},
		"block-major-7-12": {"loop"},
		"crypto-crc32c":    {"crc32c_intel", "crc32c_generic"},
		"usb:v4p1":         {"stick"},
		"block-major-70-1": nil,
		"#":                nil,
		"*":                nil,
		"../net/veth":      nil,
		"":                 nil,
	} {
		if got := sample.find(name); !slices.Equal(got, want) {
			t.Errorf("%q leads to %q, want %q", name, got, want)
		}
	}
}

func TestAModuleLoadsAfterWhatItNeeds(t *testing.T) {
	want := []string{"kernel/lib/libcrc32c.ko.xz", "kernel/net/x_tables.ko.xz", "kernel/net/nf_nat.ko.xz", "kernel/net/xt_nat.ko.xz"}
	if got := sample.files("xt_nat"); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
