package profile

import (
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/profiles"
)

const (
	maxArgs         = 6
	maxRulesPerCall = 256
)

// rules say what becomes of each call. What no rule matches is killed. Rules
// of one call that overlap have the same result, so their order is of no account.
type rules map[call][]rule

// rule allows a call whose arguments meet all its conditions, or makes it fail
// if errno is set.
type rule struct {
	args  [maxArgs]condition
	errno unix.Errno
	// yields says that a later rule which overlaps this one takes its place.
	yields bool
}

// condition holds when argument&mask == value. The zero condition always does.
type condition struct {
	mask, value uint64
}

// overlaps reports whether some arguments match both rules.
func (r rule) overlaps(other rule) bool {
	for i, a := range r.args {
		if b := other.args[i]; (a.value^b.value)&a.mask&b.mask != 0 {
			return false
		}
	}
	return true
}

func (r rules) add(c call, next rule) error {
	r[c] = slices.DeleteFunc(r[c], func(earlier rule) bool { return earlier.yields && earlier.overlaps(next) })
	firm := 0
	for _, earlier := range r[c] {
		if !earlier.yields || next.yields {
			firm++
		}
		switch {
		case earlier == next:
			return nil
		case earlier.args == [maxArgs]condition{}, earlier.errno != next.errno && earlier.overlaps(next):
			return fmt.Errorf("another rule already decides %s with these arguments; put it under deny to drop the inherited rules", c)
		}
	}
	if firm >= maxRulesPerCall {
		return fmt.Errorf("%s has over %d rules", c, maxRulesPerCall)
	}
	r[c] = append(r[c], next)
	return nil
}

// changedBy returns a copy of the rules with the changes of a built-in file.
func (r rules) changedBy(name string) (rules, error) {
	data, err := fs.ReadFile(profiles.Files, name)
	if err != nil {
		return nil, err
	}
	changes, err := decode(name, data)
	if err != nil {
		return nil, err
	}
	changed := rules{}
	for c := range r {
		changed[c] = slices.Clone(r[c])
	}
	return changed, changes.applySyscalls(changed)
}

// withoutDoomedTracer returns rules that kill for CLONE_UNTRACED if these kill for ptrace.
// A file's own rule for clone may let the leak check start its tracer. Only that would
// then be killed, and the program would wait for it for ever.
func (r rules) withoutDoomedTracer() rules {
	if len(r["ptrace"]) > 0 {
		return r
	}
	narrowed := maps.Clone(r)
	delete(narrowed, "clone")
	for _, kept := range r["clone"] {
		if flags := &kept.args[0]; kept.errno == 0 {
			if flags.value&unix.CLONE_UNTRACED != 0 {
				continue
			}
			flags.mask |= unix.CLONE_UNTRACED
		}
		if !slices.Contains(narrowed["clone"], kept) {
			narrowed["clone"] = append(narrowed["clone"], kept)
		}
	}
	return narrowed
}

// intersect returns the rules that act as r and other do when stacked: a kill
// beats a failure, which beats an allowance.
func (r rules) intersect(other rules) rules {
	both := rules{}
	for c := range r {
		for _, a := range r[c] {
			for _, b := range other[c] {
				if !a.overlaps(b) {
					continue
				}
				if a.errno != 0 {
					b.errno = a.errno
				}
				b.yields = a.yields
				for i := range b.args {
					b.args[i].mask |= a.args[i].mask
					b.args[i].value |= a.args[i].value
				}
				if !slices.Contains(both[c], b) {
					both[c] = append(both[c], b)
				}
			}
		}
	}
	return both
}

// allows reports whether the call goes through for any arguments that match.
func (r rules) allows(c call, match rule) bool {
	return slices.ContainsFunc(r[c], func(have rule) bool { return have.errno == 0 && have.overlaps(match) })
}

// firstArg matches the calls whose first argument is an int of that value.
func firstArg(value uint64) rule {
	return rule{args: [maxArgs]condition{{mask: math.MaxUint32, value: value}}}
}

// setsDumpable tells whether a rule for prctl allows PR_SET_DUMPABLE with any
// value but 0, which only gives something up.
func setsDumpable(r rule) bool {
	onlyZero := r.args[1].value == 0 && uint32(r.args[1].mask) == math.MaxUint32
	return r.errno == 0 && r.overlaps(firstArg(unix.PR_SET_DUMPABLE)) && !onlyZero
}

// forbiddenCall returns a call that p allows though no profile may, and why.
func (p *Profile) forbiddenCall() (call, string) {
	for _, c := range []call{"kexec_load", "kexec_file_load", "init_module", "finit_module", "create_module", "perf_event_open", "personality"} {
		if p.rules.allows(c, rule{}) {
			return c, fmt.Sprintf("no profile may allow %s; put it under [syscalls.fail] if a program only tries it", c)
		}
	}
	switch {
	case slices.ContainsFunc(p.rules["prctl"], setsDumpable):
		return "prctl", "no profile may allow prctl(PR_SET_DUMPABLE) but with 0; allow other requests with [[syscalls.match]]"
	case p.rules.allows("socket", firstArg(unix.AF_PACKET)):
		return "socket", "no profile may allow socket(AF_PACKET); allow other families with [[syscalls.match]]"
	case p.rules.allows("socket", firstArg(unix.AF_VSOCK)):
		return "socket", "no profile may allow socket(AF_VSOCK), which reaches the host"
	case p.rules.allows("ptrace", rule{}) && p.builtin != Debug:
		return "ptrace", "only a debugger may have ptrace; extend " + Debug + " instead"
	}
	return "", ""
}
