package netconf

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// flushPatience is for a host that is too busy to take the last attempts.
const flushPatience = 5 * time.Second

// The layout of a record. Its address is IPv6 or mapped IPv4, and all before
// the pid is its destination.
const (
	recordPort    = 16
	recordPID     = 20
	recordCommand = 24
	recordSize    = 40
)

// watchAttempts tells the host which process first tries each destination. A
// denied connection fails at once, so by the time that the host has seen its
// packet there is no socket left to look up.
func (s *Stack) watchAttempts() error {
	cgroup, err := os.Open(string(s.cgroup))
	if err != nil {
		return err
	}
	defer cgroup.Close()
	loaded, err := loadRecorders()
	if err != nil {
		return err
	}
	if err := loaded.attach(cgroup); err != nil {
		return err
	}
	reader, err := ringbuf.NewReader(loaded.records)
	if err != nil {
		return errors.Join(err, loaded.records.Close())
	}
	s.attempts.Store(reader)
	go func() {
		defer loaded.records.Close()
		s.sendAttempts(reader)
	}()
	return nil
}

// FlushAttempts returns once the host has taken the attempts so far. It concludes the
// report as soon as it has the container's exit, which comes by another stream.
func (s *Stack) FlushAttempts() {
	if reader := s.attempts.Load(); reader != nil && reader.Flush() == nil {
		select {
		case <-s.attemptsFlushed:
		case <-time.After(flushPatience):
		}
	}
}

// recorder returns a program that lets every call go on, and makes a record
// of one whose destination is not in seen.
func recorder(ipv6 bool, salt, seen, records *ebpf.Map) asm.Instructions {
	// Offsets in struct bpf_sock_addr, and of the record on the stack.
	const userIPv4, userIPv6, userPort, record = 4, 8, 24, -recordSize
	copyWord := func(to, from int16) asm.Instructions {
		return asm.Instructions{asm.LoadMem(asm.R2, asm.R1, from, asm.Word), asm.StoreMem(asm.RFP, record+to, asm.R2, asm.Word)}
	}
	program := copyWord(recordPort, userPort)
	if ipv6 {
		for offset := int16(0); offset < net.IPv6len; offset += 4 {
			program = append(program, copyWord(offset, userIPv6+offset)...)
		}
	} else {
		program = append(append(program, copyWord(12, userIPv4)...),
			asm.StoreImm(asm.RFP, record, 0, asm.Word), asm.StoreImm(asm.RFP, record+4, 0, asm.Word),
			asm.StoreImm(asm.RFP, record+8, 0, asm.Half), asm.StoreImm(asm.RFP, record+10, -1, asm.Half))
	}
	return append(program,
		asm.LoadMapValue(asm.R1, salt.FD(), 0), asm.LoadMem(asm.R2, asm.R1, 0, asm.Word), asm.StoreMem(asm.RFP, record-saltSize, asm.R2, asm.Word),
		asm.LoadMapPtr(asm.R1, seen.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, record-saltSize),
		asm.Mov.Reg(asm.R3, asm.R2), // Any value will do.
		asm.Mov.Imm(asm.R4, unix.BPF_NOEXIST),
		asm.FnMapUpdateElem.Call(),
		asm.JNE.Imm(asm.R0, 0, "allow"),

		asm.FnGetCurrentPidTgid.Call(),
		asm.RSh.Imm(asm.R0, 32),
		asm.StoreMem(asm.RFP, record+recordPID, asm.R0, asm.Word),

		asm.Mov.Reg(asm.R1, asm.RFP), asm.Add.Imm(asm.R1, record+recordCommand),
		asm.Mov.Imm(asm.R2, recordSize-recordCommand),
		asm.FnGetCurrentComm.Call(),

		asm.LoadMapPtr(asm.R1, records.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, record),
		asm.Mov.Imm(asm.R3, recordSize),
		asm.Mov.Imm(asm.R4, 0),
		asm.FnRingbufOutput.Call(),

		asm.Mov.Imm(asm.R0, 1).WithSymbol("allow"),
		asm.Return(),
	)
}

// sendAttempts opens its stream when there is something to say. If it fails,
// the host still denies and reports, but without the process.
func (s *Stack) sendAttempts(reader *ringbuf.Reader) {
	var stream net.Conn
	for {
		record, err := reader.Read()
		if errors.Is(err, ringbuf.ErrFlushed) {
			// The host ends its half when it has read ours to the end.
			if stream != nil && protocol.CloseWrite(stream) == nil {
				_, _ = io.Copy(io.Discard, stream)
			}
			stream = nil
			s.attemptsFlushed <- struct{}{}
			continue
		} else if err != nil {
			return
		}
		attempt := parseRecord([recordSize]byte(record.RawSample))
		if to := attempt.Destination.Addr(); to.IsLoopback() || to.IsUnspecified() {
			continue
		}
		// The stream of an earlier session fails at its first use.
		if stream != nil && protocol.Write(stream, attempt) == nil {
			continue
		}
		if stream != nil {
			_ = stream.Close()
		}
		if stream, err = s.openStream(protocol.StreamAttempts); err == nil {
			_ = protocol.Write(stream, attempt)
		}
	}
}

func parseRecord(record [recordSize]byte) protocol.Attempt {
	address := netip.AddrFrom16([16]byte(record[:])).Unmap()
	return protocol.Attempt{
		Destination: netip.AddrPortFrom(address, binary.BigEndian.Uint16(record[recordPort:])),
		Asker: protocol.Asker{
			PID:     int(binary.NativeEndian.Uint32(record[recordPID:])),
			Command: unix.ByteSliceToString(record[recordCommand:]),
		},
	}
}
