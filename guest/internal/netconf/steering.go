package netconf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// steering hands a stub what comes to port 53 of its address, by a program of the
// type sk_lookup. So no stub binds that port, and the workload can bind it on the
// wildcard address. Docker does the same with NAT, whose modules a guest lacks.
type steering struct {
	program *ebpf.Program
	// stubs has a socket for each service, and exempt the clients that are not steered.
	stubs, exempt *ebpf.Map
	// attachment keeps the program in place for as long as it is open.
	attachment link.Link
}

// service is port 53 of an address, as the program copies it from its context.
type service struct {
	Transport uint32
	// The address of the other version is zero.
	IPv4 [4]byte
	IPv6 [16]byte
}

// serviceClient is a client of a service.
type serviceClient struct {
	Service service
	// Port is in network byte order.
	Port [2]byte
	_    [2]byte
}

func serviceAt(transport uint32, address netip.Addr) service {
	if address.Is4() {
		return service{Transport: transport, IPv4: address.As4()}
	}
	return service{Transport: transport, IPv6: address.As16()}
}

// preloadedSteering holds a program that no stack has taken yet.
var preloadedSteering atomic.Pointer[steering]

func loadSteering() (*steering, error) {
	if s := preloadedSteering.Swap(nil); s != nil {
		return s, nil
	}
	const maxServices = 64
	stubs, stubsErr := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.SockHash, KeySize: uint32(binary.Size(service{})), ValueSize: 8, MaxEntries: maxServices})
	exempt, exemptErr := ebpf.NewMap(&ebpf.MapSpec{
		Type: ebpf.Hash, KeySize: uint32(binary.Size(serviceClient{})), ValueSize: 1, MaxEntries: 2 * maxWaiting, Flags: unix.BPF_F_NO_PREALLOC,
	})
	if err := errors.Join(stubsErr, exemptErr); err != nil {
		return nil, err
	}
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SkLookup, AttachType: ebpf.AttachSkLookup, Instructions: steer(stubs, exempt)})
	if err != nil {
		return nil, fmt.Errorf("load a program of the type sk_lookup: %w", err)
	}
	return &steering{program: program, stubs: stubs, exempt: exempt}, nil
}

func steer(stubs, exempt *ebpf.Map) asm.Instructions {
	// Offsets in struct bpf_sk_lookup, where the IPv6 address follows the IPv4 one.
	const transport, remotePort, localIPv4, localPort = 12, 36, 40, 60
	const pass = 1
	// A serviceClient is built on the stack, and begins with its service.
	key, port := -int16(binary.Size(serviceClient{})), int16(binary.Size(service{}))
	copyField := func(to, from int16, size asm.Size) asm.Instructions {
		return asm.Instructions{asm.LoadMem(asm.R2, asm.R6, from, size), asm.StoreMem(asm.RFP, key+to, asm.R2, size)}
	}
	lookUp := func(table *ebpf.Map) asm.Instructions {
		return asm.Instructions{
			asm.LoadMapPtr(asm.R1, table.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, int32(key)), asm.FnMapLookupElem.Call(),
		}
	}
	program := append(asm.Instructions{
		asm.Mov.Reg(asm.R6, asm.R1),
		asm.LoadMem(asm.R2, asm.R6, localPort, asm.Word),
		asm.JNE.Imm(asm.R2, protocol.DNSPort, "pass"),
		asm.StoreImm(asm.RFP, key+port, 0, asm.Word),
	}, copyField(0, transport, asm.Word)...)
	for offset := int16(4); offset < port; offset += 4 {
		program = append(program, copyField(offset, localIPv4+offset-4, asm.Word)...)
	}
	return slices.Concat(program, copyField(port, remotePort, asm.Half),
		lookUp(exempt), asm.Instructions{asm.JNE.Imm(asm.R0, 0, "pass")},
		lookUp(stubs), asm.Instructions{
			asm.JEq.Imm(asm.R0, 0, "pass"),
			asm.Mov.Reg(asm.R7, asm.R0),
			asm.Mov.Reg(asm.R1, asm.R6), asm.Mov.Reg(asm.R2, asm.R7), asm.Mov.Imm(asm.R3, 0),
			asm.FnSkAssign.Call(),
			asm.Mov.Reg(asm.R1, asm.R7),
			asm.FnSkRelease.Call(),

			asm.Mov.Imm(asm.R0, pass).WithSymbol("pass"),
			asm.Return(),
		})
}

// startSteering returns the steering of a network namespace, which has no stub yet.
func startSteering(namespace *os.File) (*steering, error) {
	s, err := loadSteering()
	if err != nil {
		return nil, err
	}
	if s.attachment, err = link.AttachNetNs(int(namespace.Fd()), s.program); err != nil {
		return nil, fmt.Errorf("attach a program of the type sk_lookup: %w", err)
	}
	return s, nil
}

// add makes a socket the stub of a service, until it is closed.
func (s *steering) add(at service, socket syscall.Conn) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	return control(raw, func(fd int) error { return s.stubs.Put(at, uint64(fd)) })
}

// bypass lets the client with a port reach a service's own server, until restore is called.
func (s *steering) bypass(at service, port uint16) (restore func(), err error) {
	client := serviceClient{Service: at}
	binary.BigEndian.PutUint16(client.Port[:], port)
	return func() { _ = s.exempt.Delete(client) }, s.exempt.Put(client, uint8(1))
}

func control(raw syscall.RawConn, action func(fd int) error) error {
	var result error
	err := raw.Control(func(fd uintptr) { result = action(int(fd)) })
	return errors.Join(err, result)
}
