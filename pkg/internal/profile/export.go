package profile

import (
	"maps"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Seccomp returns the profile's system calls in the standard form that
// --security-opt seccomp= takes, with those added that a runtime's init makes
// after it has loaded such a list.
func (p *Profile) Seccomp() (*specs.LinuxSeccomp, error) {
	all, err := p.rules.changedBy("export.toml")
	if err != nil {
		return nil, err
	}

	list := &specs.LinuxSeccomp{DefaultAction: specs.ActKillProcess, Architectures: []specs.Arch{specArch}}
	index := map[rule]int{}
	for _, c := range slices.Sorted(maps.Keys(all)) {
		for _, r := range all[c] {
			r.yields = false
			if _, seen := index[r]; !seen {
				index[r] = len(list.Syscalls)
				list.Syscalls = append(list.Syscalls, r.spec())
			}
			entry := &list.Syscalls[index[r]]
			entry.Names = append(entry.Names, string(c))
		}
	}
	return list, nil
}

func (r rule) spec() specs.LinuxSyscall {
	entry := specs.LinuxSyscall{Action: specs.ActAllow}
	if r.errno != 0 {
		entry.Action, entry.ErrnoRet = specs.ActErrno, new(uint(r.errno))
	}
	for _, c := range r.conditions() {
		entry.Args = append(entry.Args, specs.LinuxSeccompArg{Index: c.Argument, Op: specs.OpMaskedEqual, Value: c.Operand1, ValueTwo: c.Operand2})
	}
	return entry
}
