package nft

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Expr is one or more encoded expressions: a part of a rule.
type Expr []byte

// All joins expressions, which must all hold.
func All(exprs ...Expr) Expr {
	return slices.Concat(exprs...)
}

func expression(name string, data ...attribute) Expr {
	return Expr(nested(unix.NFTA_LIST_ELEM, text(unix.NFTA_EXPR_NAME, name), nested(unix.NFTA_EXPR_DATA, data...)))
}

// Registers hold four bytes each, and a longer value spills into the next.
const (
	first         = unix.NFT_REG32_00
	registerBytes = 4
	// second lies beyond an IPv6 address in first.
	second = first + 16/registerBytes
)

// Field is a value that a rule can read: a part of the packet, a fact about
// it, or a constant.
type Field struct {
	size int
	load func(register uint32) Expr
	// store is set for the fields that a rule can write.
	store func(register uint32) Expr
}

// Link is size bytes at offset in the Ethernet header, as it was on the wire.
func Link(offset, size int) Field { return payload(unix.NFT_PAYLOAD_LL_HEADER, offset, size) }

// Network is size bytes at offset from the start of the IP header.
func Network(offset, size int) Field { return payload(unix.NFT_PAYLOAD_NETWORK_HEADER, offset, size) }

// Transport is size bytes at offset in the header that follows IP's own.
func Transport(offset, size int) Field {
	return payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, offset, size)
}

func payload(base uint32, offset, size int) Field {
	access := func(direction uint16) func(uint32) Expr {
		return func(register uint32) Expr {
			return expression("payload", number(direction, register), number(unix.NFTA_PAYLOAD_BASE, base),
				number(unix.NFTA_PAYLOAD_OFFSET, uint32(offset)), number(unix.NFTA_PAYLOAD_LEN, uint32(size)))
		}
	}
	return Field{size, access(unix.NFTA_PAYLOAD_DREG), access(unix.NFTA_PAYLOAD_SREG)}
}

// What the kernel knows of a packet. Mark and OutputDevice are in the host's
// byte order; see [Native].
var (
	EtherType    = meta(unix.NFT_META_PROTOCOL, 2)
	Protocol     = meta(unix.NFT_META_L4PROTO, 1)
	Mark         = meta(unix.NFT_META_MARK, 4)
	OutputDevice = meta(unix.NFT_META_OIF, 4)
)

func meta(key uint32, size int) Field {
	access := func(direction uint16) func(uint32) Expr {
		return func(register uint32) Expr {
			return expression("meta", number(direction, register), number(unix.NFTA_META_KEY, key))
		}
	}
	return Field{size, access(unix.NFTA_META_DREG), access(unix.NFTA_META_SREG)}
}

// Constant is a field that always holds value.
func Constant(value ...byte) Field {
	return Field{size: len(value), load: func(register uint32) Expr {
		return expression("immediate", number(unix.NFTA_IMMEDIATE_DREG, register), data(unix.NFTA_IMMEDIATE_DATA, value))
	}}
}

// Native encodes a mark or a device's index.
func Native(value int) []byte { return binary.NativeEndian.AppendUint32(nil, uint32(value)) }

// Short encodes a port or an EtherType.
func Short(value uint16) []byte { return binary.BigEndian.AppendUint16(nil, value) }

func compare(operator uint32, value []byte) Expr {
	return expression("cmp", number(unix.NFTA_CMP_SREG, first), number(unix.NFTA_CMP_OP, operator), data(unix.NFTA_CMP_DATA, value))
}

// Is holds if the field equals value.
func (f Field) Is(value ...byte) Expr { return All(f.load(first), compare(unix.NFT_CMP_EQ, value)) }

// IsNot holds if the packet has the field, and it differs from value.
func (f Field) IsNot(value ...byte) Expr { return All(f.load(first), compare(unix.NFT_CMP_NEQ, value)) }

// Masked returns the field with only the bits of mask.
func (f Field) Masked(mask ...byte) Field {
	return Field{size: f.size, load: func(register uint32) Expr {
		return All(f.load(register), expression("bitwise",
			number(unix.NFTA_BITWISE_SREG, register), number(unix.NFTA_BITWISE_DREG, register),
			number(unix.NFTA_BITWISE_LEN, uint32(f.size)),
			data(unix.NFTA_BITWISE_MASK, mask), data(unix.NFTA_BITWISE_XOR, make([]byte, f.size))))
	}}
}

// Within holds if the field is an address in prefix.
func (f Field) Within(prefix netip.Prefix) Expr {
	mask := make([]byte, f.size)
	for bit := range prefix.Bits() {
		mask[bit/8] |= 0x80 >> (bit % 8)
	}
	return f.Masked(mask...).Is(prefix.Masked().Addr().AsSlice()...)
}

// Set writes value to a field of the packet. It corrects no checksum.
func (f Field) Set(value ...byte) Expr { return All(Constant(value...).load(first), f.store(first)) }

// Key is the fields that make up an element of a set.
type Key []Field

// size counts each field as whole registers.
func (k Key) size() int {
	size := 0
	for _, field := range k {
		size += (field.size + registerBytes - 1) / registerBytes * registerBytes
	}
	return size
}

func (k Key) load() Expr {
	var loads Expr
	for i, field := range k {
		loads = All(loads, field.load(first+uint32(k[:i].size()/registerBytes)))
	}
	return loads
}

// In holds if the key is in the named set.
func (k Key) In(set string) Expr {
	return All(k.load(), expression("lookup", text(unix.NFTA_LOOKUP_SET, set), number(unix.NFTA_LOOKUP_SREG, first)))
}

// Remember puts the key in the named set, until it has not been seen for
// lifetime.
func (k Key) Remember(set string, lifetime time.Duration) Expr {
	return All(k.load(), expression("dynset", text(unix.NFTA_DYNSET_SET_NAME, set),
		number(unix.NFTA_DYNSET_OP, unix.NFT_DYNSET_OP_UPDATE), number(unix.NFTA_DYNSET_SREG_KEY, first),
		long(unix.NFTA_DYNSET_TIMEOUT, uint64(lifetime.Milliseconds()))))
}

// Forget takes the key out of the named set.
func (k Key) Forget(set string) Expr {
	const remove = 2 // NFT_DYNSET_OP_DELETE
	return All(k.load(), expression("dynset", text(unix.NFTA_DYNSET_SET_NAME, set),
		number(unix.NFTA_DYNSET_OP, remove), number(unix.NFTA_DYNSET_SREG_KEY, first)))
}

// Limit holds for at most perSecond packets a second, and as many at once.
func Limit(perSecond uint32) Expr {
	return expression("limit", long(unix.NFTA_LIMIT_RATE, uint64(perSecond)), long(unix.NFTA_LIMIT_UNIT, 1),
		number(unix.NFTA_LIMIT_BURST, perSecond))
}
