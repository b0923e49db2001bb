package profile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	seccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/stricttoml"
)

// call is the name of a system call of this architecture.
type call string

// UnmarshalTOML refuses a name that libseccomp cannot put in a filter.
func (c *call) UnmarshalTOML(raw []byte) error { return stricttoml.Scalar(raw, c) }

// UnmarshalText is UnmarshalTOML for a bare name.
func (c *call) UnmarshalText(name []byte) error {
	*c = call(name)
	if _, err := c.number(); err == nil {
		return nil
	}
	var known []string
	for number := range seccomp.ScmpSyscall(1024) {
		if name, err := number.GetName(); err == nil {
			known = append(known, name)
		}
	}
	return fmt.Errorf("unknown system call %.64q; the nearest is %q", name, stricttoml.Nearest(string(name), known))
}

func (c call) number() (seccomp.ScmpSyscall, error) {
	number, err := seccomp.GetSyscallFromName(string(c))
	// A negative number stands for a call of another architecture.
	if err == nil && (number < 0 || strings.Contains(string(c), "\x00")) {
		err = seccomp.ErrSyscallDoesNotExist
	}
	return number, err
}

// initRules are all that the launcher needs once it has started the command.
var initRules = rules{
	"close": {{}}, "exit_group": {{}}, "kill": {{}}, "restart_syscall": {{}}, "rt_sigtimedwait": {{}}, "wait4": {{}},
}

// compile returns the rules as a program for the kernel.
func (r rules) compile() ([]byte, error) {
	filter, err := seccomp.NewFilter(seccomp.ActKillProcess)
	if err != nil {
		return nil, err
	}
	defer filter.Release()
	// The default ends only the calling thread, and the process may exit 0.
	if err := filter.SetBadArchAction(seccomp.ActKillProcess); err != nil {
		return nil, err
	}
	var newer []uint32
	for _, c := range slices.Sorted(maps.Keys(r)) {
		number, err := c.number()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", c, err)
		}
		if number > newestCall {
			newer = append(newer, uint32(number))
		}
		for _, rule := range r[c] {
			if err := filter.AddRuleConditionalExact(number, rule.action(), rule.conditions()); err != nil {
				return nil, fmt.Errorf("%s: %w", c, err)
			}
		}
	}
	program, err := binary.Append(nil, binary.NativeEndian, prologue(newer))
	if err != nil {
		return nil, err
	}
	body, err := export(filter)
	if err != nil {
		return nil, err
	}
	program = append(program, body...)
	if length := len(program) / unix.SizeofSockFilter; length > unix.BPF_MAXINSNS {
		return nil, fmt.Errorf("%d instructions are over the kernel's limit of %d; use fewer matches", length, unix.BPF_MAXINSNS)
	}
	return program, nil
}

func (r rule) action() seccomp.ScmpAction {
	if r.errno == 0 {
		return seccomp.ActAllow
	}
	return seccomp.ActErrno.SetReturnCode(int16(r.errno))
}

func (r rule) conditions() []seccomp.ScmpCondition {
	var conditions []seccomp.ScmpCondition
	for i, c := range r.args {
		if c.mask != 0 {
			conditions = append(conditions, seccomp.ScmpCondition{Argument: uint(i), Op: seccomp.CompareMaskedEqual, Operand1: c.mask, Operand2: c.value})
		}
	}
	return conditions
}

// prologue answers ENOSYS to the native calls that are newer than the profiles,
// apart from those listed, and falls through for all others. libseccomp has no
// rule for a range of numbers.
func prologue(listed []uint32) []unix.SockFilter {
	const (
		load = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		jump = unix.BPF_JMP | unix.BPF_K
		// Offsets in struct seccomp_data.
		numberField, archField = 0, 4
	)
	n := uint8(len(listed))
	program := []unix.SockFilter{
		{Code: load, K: archField},
		{Code: jump | unix.BPF_JEQ, K: auditArch, Jf: n + 4},
		{Code: load, K: numberField},
		{Code: jump | unix.BPF_JGT, K: newestCall, Jf: n + 2},
		{Code: jump | unix.BPF_JGE, K: firstForeignCall, Jt: n + 1},
	}
	for i, number := range listed {
		program = append(program, unix.SockFilter{Code: jump | unix.BPF_JEQ, K: number, Jt: n - uint8(i)})
	}
	return append(program, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)})
}

// export goes through a file, since libseccomp exports to memory only from 2.6.
func export(filter *seccomp.ScmpFilter) (program []byte, err error) {
	fd, err := unix.MemfdCreate("filter", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "filter")
	defer func() { err = errors.Join(err, f.Close()) }()
	if err := filter.ExportBPF(f); err != nil {
		return nil, err
	}
	return io.ReadAll(io.NewSectionReader(f, 0, unlimited))
}
