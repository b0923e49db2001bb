package profile

import (
	"fmt"
	"strings"
	"testing"
)

func extending(base, text string) (*Profile, error) {
	return parse("p.toml", fmt.Appendf(nil, "extends = %q\n%s", base, text))
}

func TestRootAcceptAndASLR(t *testing.T) {
	for _, c := range []struct{ base, text, want string }{
		{Build, "", "false host false"},
		{Build, "disk.root = 'keep'\nkernel.aslr = true", "false host false"},
		{Run, "disk.root = 'discard'", "true host false"},
		{Debug, "kernel.aslr = false", "false host true"},
		{Build, "network.accept = []", "false nobody false"},
		{Build, "network.accept = ['10.0.0.0/8', '192.0.2.1', 'fd00::1', 'host']", "false host, 10.0.0.0/8, 192.0.2.1, [fd00::1] false"},

		{Build, "disk.root = 'Discard'", `p.toml:2:6: root must be "keep" or "discard"`},
		{Build, "disk.root = false", `p.toml:2:13: expected text in quotes`},
		{Build, "kernel.aslr = false", `p.toml:2:8: only a debugger's profile may fix addresses`},
		{Debug, "kernel.aslr = 'off'", `p.toml:2:15: expected true or false`},
		{Build, "network.accept = '10.0.0.1'", `p.toml:2:18: expected a list`},
		{Build, "network.accept = ['a.test']", `p.toml:2:19: invalid client "a.test": write an address`},
		{Build, "network.accept = ['10.0.0.1:80']", `p.toml:2:19: invalid client "10.0.0.1:80": leave the port out`},
	} {
		p, err := extending(c.base, c.text)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprintf("%t %s %t", p.Disk.DiscardRoot, p.Accept, p.FixedAddresses)
		}
		if !strings.HasPrefix(got, c.want) {
			t.Errorf("%s:\n got %s\nwant %s", c.text, got, c.want)
		}
	}
}

func TestTwoProfilesGiveWhatBothAllow(t *testing.T) {
	for _, c := range []struct{ a, b, want string }{
		{"", "", "false host false"},
		{"", "disk.root = 'discard'\nkernel.aslr = false", "true host false"},
		{"kernel.aslr = false", "kernel.aslr = false", "false host true"},
		{"", "network.accept = []", "false nobody false"},
		{"", "network.accept = ['10.0.0.0/8', 'host']", "false host false"},
		{"network.accept = ['10.1.0.0/16', '::1']", "network.accept = ['10.0.0.0/8']", "false 10.1.0.0/16 false"},
		{"network.accept = ['::/0']", "network.accept = ['0.0.0.0/0']", "false nobody false"},
	} {
		a, b := must(extending(Debug, c.a)), must(extending(Debug, c.b))
		for _, p := range []*Profile{a.within(b), b.within(a)} {
			if got := fmt.Sprintf("%t %s %t", p.Disk.DiscardRoot, p.Accept, p.FixedAddresses); got != c.want {
				t.Errorf("%q and %q: got %s, want %s", c.a, c.b, got, c.want)
			}
		}
	}
}
