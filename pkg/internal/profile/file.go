package profile

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/stricttoml"
)

// file is a profile as it is written: the changes to the one that it extends.
type file struct {
	Extends string `toml:"extends"`
	Limits  struct {
		Memory       *stricttoml.Size `toml:"memory"`
		CPUs         *float64         `toml:"cpus"`
		Pids         *int64           `toml:"pids"`
		OpenFiles    *int64           `toml:"open_files"`
		CPUTime      *durationLimit   `toml:"cpu_time"`
		AddressSpace *sizeLimit       `toml:"address_space"`
		WallClock    *durationLimit   `toml:"wall_clock"`
	} `toml:"limits"`
	Disk struct {
		Size           *stricttoml.Size `toml:"size"`
		BytesPerSecond *stricttoml.Size `toml:"bytes_per_second"`
		IOPS           *int64           `toml:"iops"`
		Root           *string          `toml:"root"`
	} `toml:"disk"`
	Network struct {
		Allow  []destination `toml:"allow"`
		Accept *[]client     `toml:"accept"`
	} `toml:"network"`
	Kernel struct {
		ASLR *bool `toml:"aslr"`
	} `toml:"kernel"`
	Syscalls syscalls `toml:"syscalls"`
	// Harmless has rules that give way to a later file's match. So a built-in
	// profile can learn of more calls, and break no file that has decided them.
	Harmless syscalls `toml:"harmless"`

	path string
	data []byte
}

type syscalls struct {
	Allow []call            `toml:"allow"`
	Deny  []call            `toml:"deny"`
	Fail  map[string][]call `toml:"fail"`
	Match []match           `toml:"match"`
}

// match allows a call, or makes it fail, for some arguments only.
type match struct {
	Call call `toml:"call"`
	Args []struct {
		Index  uint     `toml:"index"`
		Mask   *uint64  `toml:"mask"`
		Values []uint64 `toml:"values"`
	} `toml:"args"`
	Fail string `toml:"fail"`
}

// destination is a HOST[:PORT], as --allow-egress takes it.
type destination string

func (d *destination) UnmarshalTOML(raw []byte) error { return stricttoml.Scalar(raw, d) }

func (d *destination) UnmarshalText(text []byte) error {
	*d = destination(text)
	_, err := egress.Parse([]string{string(text)})
	return err
}

// client is an entry of [egress.Clients].
type client string

func (c *client) UnmarshalTOML(raw []byte) error { return stricttoml.Scalar(raw, c) }

func (c *client) UnmarshalText(text []byte) error {
	*c = client(text)
	_, err := egress.ParseClients([]string{string(text)})
	return err
}

// sizeLimit and durationLimit may also be "unlimited".
type (
	sizeLimit     stricttoml.Size
	durationLimit stricttoml.Duration
)

func (l *sizeLimit) UnmarshalTOML(raw []byte) error {
	*l = unlimited
	if isUnlimited(raw) {
		return nil
	}
	return (*stricttoml.Size)(l).UnmarshalTOML(raw)
}

func (l *durationLimit) UnmarshalTOML(raw []byte) error {
	*l = unlimited
	if isUnlimited(raw) {
		return nil
	}
	return (*stricttoml.Duration)(l).UnmarshalTOML(raw)
}

func isUnlimited(raw []byte) bool {
	return strings.EqualFold(strings.Trim(string(raw), `"'`), "unlimited")
}

func decode(path string, data []byte) (*file, error) {
	f := &file{path: path, data: data}
	return f, stricttoml.Decode(path, data, f)
}

// fault returns an error that points at a word of the file.
func (f *file) fault(word, message string) error {
	return fmt.Errorf("%s: %s", stricttoml.Place(f.path, f.data, word), message)
}

// resolve applies the file to the profile that it extends.
func (f *file) resolve() (*Profile, error) {
	p := &Profile{rules: rules{}, Accept: egress.DefaultClients}
	if f.Extends != "" {
		var err error
		if p, err = builtin(f.Extends); err != nil {
			return nil, f.fault("extends", err.Error())
		}
	}
	p.Text = f.data
	if err := f.applyLimits(p); err != nil {
		return nil, err
	}
	if err := f.applyRoot(p); err != nil {
		return nil, err
	}
	if err := f.applyNetwork(p); err != nil {
		return nil, err
	}
	if aslr := f.Kernel.ASLR; aslr != nil {
		if p.FixedAddresses = !*aslr; p.FixedAddresses && f.Extends != Debug {
			return nil, f.fault("aslr", fmt.Sprintf("only a debugger's profile may fix addresses; start the file with extends = %q", Debug))
		}
	}
	return p, f.applySyscalls(p.rules)
}

func (f *file) applyRoot(p *Profile) error {
	if root := f.Disk.Root; root != nil {
		if p.Disk.DiscardRoot = *root == RootDiscard; !p.Disk.DiscardRoot && *root != RootKeep {
			return f.fault("root", fmt.Sprintf("root must be %q or %q", RootKeep, RootDiscard))
		}
	}
	return nil
}

func (f *file) applyNetwork(p *Profile) (err error) {
	for _, allowed := range f.Network.Allow {
		p.Egress = append(p.Egress, string(allowed))
	}
	if f.Network.Accept == nil {
		return nil
	}
	var clients []string
	for _, accepted := range *f.Network.Accept {
		clients = append(clients, string(accepted))
	}
	if p.Accept, err = egress.ParseClients(clients); err != nil {
		return f.fault("accept", err.Error())
	}
	return nil
}

func (f *file) applyLimits(p *Profile) error {
	l, d := &p.limits, &p.Disk
	set(&l.memory, f.Limits.Memory)
	set(&l.cpus, f.Limits.CPUs)
	set(&l.pids, f.Limits.Pids)
	set(&l.openFiles, f.Limits.OpenFiles)
	set(&l.cpuTime, f.Limits.CPUTime)
	set(&l.addressSpace, f.Limits.AddressSpace)
	set(&l.wallClock, f.Limits.WallClock)
	set(&d.Bytes, f.Disk.Size)
	set(&d.BytesPerSecond, f.Disk.BytesPerSecond)
	set(&d.IOPS, f.Disk.IOPS)
	// Zero often means "no limit" elsewhere, and a bare 512 megabytes. Neither
	// is guessed at.
	for _, check := range []struct {
		key   string
		valid bool
		rule  string
	}{
		{"memory", l.memory >= 8<<20, `at least "8MiB"`},
		{"cpus", l.cpus >= 0.01 && l.cpus <= 1024, "from 0.01 to 1024"},
		{"pids", l.pids >= minPids && l.pids <= 1<<22, "from 2 to 4194304"},
		{"open_files", l.openFiles >= 8, "at least 8"},
		{"cpu_time", l.cpuTime >= time.Millisecond, `at least "1ms", or "unlimited"`},
		{"address_space", l.addressSpace >= 8<<20, `at least "8MiB", or "unlimited"`},
		{"wall_clock", l.wallClock > 0, `above zero, or "unlimited"`},
		{"size", d.Bytes >= 16<<20, `at least "16MiB"`},
		{"bytes_per_second", d.BytesPerSecond >= 64<<10, `at least "64KiB"`},
		{"iops", d.IOPS >= 10 && d.IOPS <= math.MaxInt32, "from 10 to 2147483647"},
	} {
		if !check.valid {
			return f.fault(check.key, check.key+" must be "+check.rule)
		}
	}
	return nil
}

func set[To, From ~int64 | ~float64](to *To, from *From) {
	if from != nil {
		*to = To(*from)
	}
}

func (f *file) applySyscalls(r rules) error {
	if err := f.applyTable(r, f.Syscalls, false); err != nil {
		return err
	}
	return f.applyTable(r, f.Harmless, true)
}

// applyTable changes the inherited rules. A call under allow, deny or fail
// loses the rules that it had; a match adds to what is left.
func (f *file) applyTable(r rules, table syscalls, yields bool) error {
	listed := map[call]string{}
	replace := func(list string, calls []call, with ...rule) error {
		for _, c := range calls {
			if other, twice := listed[c]; twice && other != list {
				return f.fault(string(c), fmt.Sprintf("%s is under both %s and %s; keep one", c, other, list))
			}
			listed[c], r[c] = list, slices.Clone(with)
		}
		return nil
	}
	if err := replace("deny", table.Deny); err != nil {
		return err
	}
	if err := replace("allow", table.Allow, rule{yields: yields}); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(table.Fail)) {
		errno, err := f.errno(name)
		if err != nil {
			return err
		}
		if err := replace(name, table.Fail[name], rule{errno: errno, yields: yields}); err != nil {
			return err
		}
	}
	for _, m := range table.Match {
		added, err := f.expand(m)
		if err != nil {
			return err
		}
		for _, next := range added {
			next.yields = yields
			if err := r.add(m.Call, next); err != nil {
				return f.fault(string(m.Call), err.Error())
			}
		}
	}
	return nil
}

// expand returns a rule for each combination of a match's values.
func (f *file) expand(m match) ([]rule, error) {
	if m.Call == "" || len(m.Args) == 0 {
		return nil, f.fault("syscalls.match", "a match needs a call and its args")
	}
	expanded := []rule{{}}
	if m.Fail != "" {
		var err error
		if expanded[0].errno, err = f.errno(m.Fail); err != nil {
			return nil, err
		}
	}
	for _, arg := range m.Args {
		// Most arguments are ints, whose upper half the kernel ignores.
		mask := uint64(math.MaxUint32)
		if arg.Mask != nil {
			mask = *arg.Mask
		}
		problem := ""
		switch {
		case arg.Index >= maxArgs || expanded[0].args[arg.Index].mask != 0:
			problem = "needs an index from 0 to 5, each at most once"
		case len(arg.Values) == 0 || len(arg.Values)*len(expanded) > maxRulesPerCall:
			problem = fmt.Sprintf("needs values, in at most %d combinations", maxRulesPerCall)
		case mask == 0 || slices.ContainsFunc(arg.Values, func(v uint64) bool { return v&^mask != 0 }):
			problem = fmt.Sprintf("needs a mask that covers its values, not %#x", mask)
		}
		if problem != "" {
			return nil, f.fault(string(m.Call), fmt.Sprintf("argument %d of %s %s", arg.Index, m.Call, problem))
		}
		var product []rule
		for _, r := range expanded {
			for _, value := range arg.Values {
				r.args[arg.Index] = condition{mask: mask, value: value}
				product = append(product, r)
			}
		}
		expanded = product
	}
	return expanded, nil
}

func (f *file) errno(name string) (unix.Errno, error) {
	// ErrnoName knows this one only as ENOTSUP.
	if name == "EOPNOTSUPP" {
		return unix.EOPNOTSUPP, nil
	}
	names := []string{"EOPNOTSUPP"}
	for errno := unix.EPERM; errno <= unix.EHWPOISON; errno++ {
		if known := unix.ErrnoName(errno); known != "" {
			if known == name {
				return errno, nil
			}
			names = append(names, known)
		}
	}
	return 0, f.fault(name, fmt.Sprintf("unknown error %.64q; the nearest is %q", name, stricttoml.Nearest(name, names)))
}
