package nft

import "golang.org/x/sys/unix"

// Netfilter's own verdicts, and the attributes of fwd that package unix lacks.
const (
	verdictDrop   = 0
	verdictAccept = 1

	forwardAddress = 2
	forwardFamily  = 3
)

func verdict(code int32, chain ...attribute) Expr {
	return expression("immediate", number(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_VERDICT),
		nested(unix.NFTA_IMMEDIATE_DATA,
			nested(unix.NFTA_DATA_VERDICT, append(chain, number(unix.NFTA_VERDICT_CODE, uint32(code)))...)))
}

// Accept lets the packet go on to the namespace's own stack.
func Accept() Expr { return verdict(verdictAccept) }

// Drop discards the packet.
func Drop() Expr { return verdict(verdictDrop) }

// Goto goes on in another chain, and does not come back.
func Goto(chain string) Expr { return verdict(unix.NFT_GOTO, text(unix.NFTA_VERDICT_CHAIN, chain)) }

// Forward sends the frame out of a device as it is.
func Forward(device int) Expr {
	return All(Constant(Native(device)...).load(first), expression("fwd", number(unix.NFTA_FWD_SREG_DEV, first)))
}

// Copy sends a copy of the frame out of a device.
func Copy(device int) Expr {
	return All(Constant(Native(device)...).load(first), expression("dup", number(unix.NFTA_DUP_SREG_DEV, first)))
}

// Route sends the IP packet out of a device in a new frame, to the neighbour
// with the address nextHop, which this namespace's stack finds.
func Route(device int, nextHop Field) Expr {
	return All(nextHop.load(first), Constant(Native(device)...).load(second), expression("fwd",
		number(unix.NFTA_FWD_SREG_DEV, second), number(forwardAddress, first), number(forwardFamily, familyOf(nextHop))))
}

// Divert hands the packet, unchanged, to the transparent socket that listens
// at address and port.
func Divert(address Field, port uint16) Expr {
	const tproxyFamily, tproxyAddress, tproxyPort = 1, 2, 3
	return All(address.load(first), Constant(Short(port)...).load(second), expression("tproxy",
		number(tproxyFamily, familyOf(address)), number(tproxyAddress, first), number(tproxyPort, second)))
}

func familyOf(address Field) uint32 {
	if address.size == 4 {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

// Log sends the start of the packet to the [PacketLog] of group, at once.
func Log(group uint16) Expr {
	return expression("log", raw(unix.NFTA_LOG_GROUP, Short(group)), raw(unix.NFTA_LOG_QTHRESHOLD, Short(1)))
}
