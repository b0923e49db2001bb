// Package nft writes nftables rules over netlink.
//
// github.com/google/nftables cannot express what a sandbox depends on: the
// netdev family's fwd and dup, and tables that end with their owner.
package nft

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"
)

// Family says which hooks a table can use.
type Family uint8

// The families.
const (
	Inet   Family = unix.NFPROTO_INET
	Netdev Family = unix.NFPROTO_NETDEV
)

// Table names a table.
type Table struct {
	Family Family
	Name   string
}

// Hook is a place where a chain gets packets.
type Hook struct {
	// Number is one of the kernel's NF_INET_ or NF_NETDEV_ hooks.
	Number   uint32
	Priority int32
	// Device names the interface of an ingress hook.
	Device string
	// Drop discards what no rule decides on.
	Drop bool
}

// InetIngress is the hook at which an [Inet] table sees what a device receives.
const InetIngress = 5

// Batch is a list of changes that take effect together, or not at all.
type Batch struct {
	messages [][]byte
	sets     uint32
}

func (b *Batch) add(table Table, kind, flags uint16, attributes ...attribute) {
	// Attribute 1 names the table in every kind of message.
	attributes = append([]attribute{text(unix.NFTA_TABLE_NAME, table.Name)}, attributes...)
	b.messages = append(b.messages, message(unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags, uint8(table.Family), 0, attributes...))
}

// AddTable adds a table that only the committing [Conn] can change, and that
// the kernel removes when that closes.
func (b *Batch) AddTable(table Table) {
	const owned = 2 // NFT_TABLE_F_OWNER
	b.add(table, unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE|unix.NLM_F_EXCL, number(unix.NFTA_TABLE_FLAGS, owned))
}

// Flush removes all rules of a table, and keeps its chains and sets.
func (b *Batch) Flush(table Table) {
	b.add(table, unix.NFT_MSG_DELRULE, 0)
}

// AddChain adds a chain that only [Goto] leads to.
func (b *Batch) AddChain(table Table, name string) {
	b.add(table, unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, text(unix.NFTA_CHAIN_NAME, name))
}

// AddHook adds a chain that gets the packets of hook.
func (b *Batch) AddHook(table Table, name string, hook Hook) {
	place := []attribute{number(unix.NFTA_HOOK_HOOKNUM, hook.Number), number(unix.NFTA_HOOK_PRIORITY, uint32(hook.Priority))}
	if hook.Device != "" {
		place = append(place, text(unix.NFTA_HOOK_DEV, hook.Device))
	}
	policy := uint32(verdictAccept)
	if hook.Drop {
		policy = verdictDrop
	}
	b.add(table, unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, text(unix.NFTA_CHAIN_NAME, name),
		nested(unix.NFTA_CHAIN_HOOK, place...), number(unix.NFTA_CHAIN_POLICY, policy), text(unix.NFTA_CHAIN_TYPE, "filter"))
}

// DeleteChain removes a chain.
func (b *Batch) DeleteChain(table Table, name string) {
	b.add(table, unix.NFT_MSG_DELCHAIN, 0, text(unix.NFTA_CHAIN_NAME, name))
}

// AddRule appends a rule to a chain.
func (b *Batch) AddRule(table Table, chain string, exprs ...Expr) {
	b.add(table, unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND, text(unix.NFTA_RULE_CHAIN, chain),
		nested(unix.NFTA_RULE_EXPRESSIONS, attribute(All(exprs...))))
}

// AddSet adds a set of at most size keys that are shaped like key. Both
// [Batch.AddElement] and [Key.Remember] can fill it.
func (b *Batch) AddSet(table Table, name string, key Key, size uint32) {
	b.sets++
	b.add(table, unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, text(unix.NFTA_SET_NAME, name), number(unix.NFTA_SET_ID, b.sets),
		number(unix.NFTA_SET_FLAGS, unix.NFT_SET_TIMEOUT|unix.NFT_SET_EVAL), number(unix.NFTA_SET_KEY_LEN, uint32(key.size())),
		nested(unix.NFTA_SET_DESC, number(unix.NFTA_SET_DESC_SIZE, size)))
}

// AddElement puts a key in a set for good, given the value of each field.
func (b *Batch) AddElement(table Table, set string, values ...[]byte) {
	var key []byte
	for _, value := range values {
		key = pad(append(key, value...))
	}
	b.add(table, unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE, text(unix.NFTA_SET_ELEM_LIST_SET, set),
		nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, nested(unix.NFTA_LIST_ELEM, data(unix.NFTA_SET_ELEM_KEY, key))))
}

// EmptySet removes all keys from a set.
func (b *Batch) EmptySet(table Table, set string) {
	b.add(table, unix.NFT_MSG_DELSETELEM, 0, text(unix.NFTA_SET_ELEM_LIST_SET, set))
}

func (b *Batch) encode() []byte {
	mark := func(kind uint16) []byte { return message(kind, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES) }
	return slices.Concat(mark(unix.NFNL_MSG_BATCH_BEGIN), slices.Concat(b.messages...), mark(unix.NFNL_MSG_BATCH_END))
}

// headerSize is the size of the header that netfilter adds to netlink's.
const headerSize = 4

func message(kind, flags uint16, family uint8, resource uint16, attributes ...attribute) []byte {
	body := slices.Concat(attributes...)
	out := binary.NativeEndian.AppendUint32(nil, uint32(unix.NLMSG_HDRLEN+headerSize+len(body)))
	out = binary.NativeEndian.AppendUint16(out, kind)
	out = binary.NativeEndian.AppendUint16(out, unix.NLM_F_REQUEST|flags)
	out = binary.NativeEndian.AppendUint64(out, 0) // sequence number and port
	out = binary.BigEndian.AppendUint16(append(out, family, unix.NFNETLINK_V0), resource)
	return append(out, body...)
}

// attribute is an encoded netlink attribute.
type attribute []byte

func raw(kind uint16, value []byte) attribute {
	out := binary.NativeEndian.AppendUint16(nil, uint16(unix.NLA_HDRLEN+len(value)))
	return pad(append(binary.NativeEndian.AppendUint16(out, kind), value...))
}

func pad(value []byte) []byte { return append(value, make([]byte, -len(value)&3)...) }

func text(kind uint16, value string) attribute { return raw(kind, append([]byte(value), 0)) }

func number(kind uint16, value uint32) attribute {
	return raw(kind, binary.BigEndian.AppendUint32(nil, value))
}

func long(kind uint16, value uint64) attribute {
	return raw(kind, binary.BigEndian.AppendUint64(nil, value))
}

func nested(kind uint16, attributes ...attribute) attribute {
	return raw(kind|unix.NLA_F_NESTED, slices.Concat(attributes...))
}

func data(kind uint16, value []byte) attribute { return nested(kind, raw(unix.NFTA_DATA_VALUE, value)) }
