package netconf

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// saltSize is the length of the salt that starts each key in the table of
// destinations. It stands in for the table's own seed, which clones share.
const saltSize = 4

// recorders are the programs that record attempts, verified and compiled.
type recorders struct {
	programs      map[ebpf.AttachType]*ebpf.Program
	salt, records *ebpf.Map
}

// preloaded holds recorders that no stack has taken yet.
var preloaded atomic.Pointer[recorders]

// Preload does ahead of time the part of filtering, and of a stub, that is the
// same for every network.
func Preload() {
	r, _ := loadRecorders() // Whoever needs them tries again, and reports it.
	preloaded.Store(r)
	s, _ := loadSteering()
	preloadedSteering.Store(s)
}

func loadRecorders() (*recorders, error) {
	if r := preloaded.Swap(nil); r != nil {
		return r, nil
	}
	salt, saltErr := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: saltSize, MaxEntries: 1})
	seen, seenErr := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.LRUHash, KeySize: saltSize + recordPID, ValueSize: 1, MaxEntries: 256})
	records, recordsErr := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.RingBuf, MaxEntries: 64 << 10})
	if err := errors.Join(saltErr, seenErr, recordsErr); err != nil {
		return nil, err
	}
	defer seen.Close()
	r := &recorders{programs: map[ebpf.AttachType]*ebpf.Program{}, salt: salt, records: records}
	for hook, ipv6 := range map[ebpf.AttachType]bool{
		ebpf.AttachCGroupInet4Connect: false, ebpf.AttachCGroupUDP4Sendmsg: false,
		ebpf.AttachCGroupInet6Connect: true, ebpf.AttachCGroupUDP6Sendmsg: true,
	} {
		program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.CGroupSockAddr, AttachType: hook, Instructions: recorder(ipv6, salt, seen, records)})
		if err != nil {
			return nil, fmt.Errorf("load the program for %s: %w", hook, err)
		}
		r.programs[hook] = program
	}
	return r, nil
}

// attach leaves the programs in place for as long as the cgroup exists, and
// closes all but the records.
func (r *recorders) attach(cgroup *os.File) error {
	defer r.salt.Close()
	salt := make([]byte, saltSize)
	_, _ = rand.Read(salt) // It cannot fail.
	if err := r.salt.Put(uint32(0), salt); err != nil {
		return err
	}
	for hook, program := range r.programs {
		defer program.Close()
		err := link.RawAttachProgram(link.RawAttachProgramOptions{Target: int(cgroup.Fd()), Program: program, Attach: hook, Flags: unix.BPF_F_ALLOW_MULTI})
		if err != nil {
			return fmt.Errorf("attach to %s: %w", hook, err)
		}
	}
	return nil
}
