package profile

import (
	"fmt"
	"strings"
	"testing"
)

func extending(base, text string) (*Profile, error) {
	return parse("p.toml", fmt.Appendf(nil, "extends = %q\n%s", base, text))
}

func (a Accept) describe() string {
	switch {
	case a.From == nil:
		return "gateways"
	case a.OnlyGateways:
		return fmt.Sprint("gateways in ", a.From)
	}
	return fmt.Sprint(a.From)
}

func TestRootAcceptAndASLR(t *testing.T) {
	for _, c := range []struct{ base, text, want string }{
		{Build, "", "false gateways false"},
		{Build, "disk.root = 'keep'\nkernel.aslr = true", "false gateways false"},
		{Run, "disk.root = 'discard'", "true gateways false"},
		{Debug, "kernel.aslr = false", "false gateways true"},
		{Build, "network.accept = []", "false [] false"},
		{Build, "network.accept = ['10.0.0.0/8', '192.0.2.1', 'fd00::1', '::/0']", "false [10.0.0.0/8 192.0.2.1/32 fd00::1/128 ::/0] false"},

		{Build, "disk.root = 'Discard'", `p.toml:2:6: root must be "keep" or "discard"`},
		{Build, "disk.root = false", `p.toml:2:13: expected text in quotes`},
		{Build, "kernel.aslr = false", `p.toml:2:8: only a debugger's profile may fix addresses`},
		{Debug, "kernel.aslr = 'off'", `p.toml:2:15: expected true or false`},
		{Build, "network.accept = '10.0.0.1'", `p.toml:2:18: expected a list`},
		{Build, "network.accept = ['a.test']", `p.toml:2:19: "a.test" is neither an address nor a range`},
		{Build, "network.accept = ['10.0.0.1:80']", `p.toml:2:19: "10.0.0.1:80" is neither`},
		{Build, "network.accept = ['fe80::1%eth0']", `p.toml:2:19: "fe80::1%eth0" is neither`},
		{Build, "network.accept = ['::ffff:10.0.0.1']", `p.toml:2:19: "::ffff:10.0.0.1" would match nobody`},
		{Build, "network.accept = ['10.1.2.3/8']", `p.toml:2:19: "10.1.2.3/8" could mean "10.1.2.3" or "10.0.0.0/8"`},
	} {
		p, err := extending(c.base, c.text)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprintf("%t %s %t", p.Disk.DiscardRoot, p.Accept.describe(), p.FixedAddresses)
		}
		if !strings.HasPrefix(got, c.want) {
			t.Errorf("%s:\n got %s\nwant %s", c.text, got, c.want)
		}
	}
}

func TestTwoProfilesGiveWhatBothAllow(t *testing.T) {
	for _, c := range []struct{ a, b, want string }{
		{"", "", "false gateways false"},
		{"", "disk.root = 'discard'\nkernel.aslr = false", "true gateways false"},
		{"kernel.aslr = false", "kernel.aslr = false", "false gateways true"},
		{"", "network.accept = []", "false gateways in [] false"},
		{"", "network.accept = ['10.0.0.0/8']", "false gateways in [10.0.0.0/8] false"},
		{"network.accept = ['10.1.0.0/16', '::1']", "network.accept = ['10.0.0.0/8']", "false [10.1.0.0/16] false"},
		{"network.accept = ['::/0']", "network.accept = ['0.0.0.0/0']", "false [] false"},
	} {
		a, b := must(extending(Debug, c.a)), must(extending(Debug, c.b))
		for _, p := range []*Profile{a.within(b), b.within(a)} {
			if got := fmt.Sprintf("%t %s %t", p.Disk.DiscardRoot, p.Accept.describe(), p.FixedAddresses); got != c.want {
				t.Errorf("%q and %q: got %s, want %s", c.a, c.b, got, c.want)
			}
		}
	}
}
