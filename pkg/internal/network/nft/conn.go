package nft

import (
	"encoding/binary"
	"errors"
	"os"
	"sync"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Conn owns the tables that it adds.
type Conn struct {
	// mu keeps each batch together with its replies.
	mu     sync.Mutex
	socket *os.File
}

// Dial connects to netfilter in the caller's network namespace.
func Dial() (*Conn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	return &Conn{socket: os.NewFile(uintptr(fd), "nftables")}, nil
}

// Commit makes the changes of a batch.
func (c *Conn) Commit(batch *Batch) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	socket, err := c.socket.SyscallConn()
	if err != nil {
		return err
	}
	var result error
	if err := socket.Control(func(fd uintptr) { result = exchange(int(fd), batch.encode()) }); err != nil {
		return err
	}
	return result
}

// exchange relies on the kernel handling a batch within the call that sends
// it. No message asks for an acknowledgement, so every reply is a failure.
func exchange(fd int, request []byte) error {
	// A batch must fit the send buffer. If it does not, Sendto says so.
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, len(request)); err != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, len(request))
	}
	if err := unix.Sendto(fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	var firstFailure error
	for {
		var reply [unix.NLMSG_HDRLEN + unix.SizeofNlMsgerr]byte
		_, _, err := unix.Recvfrom(fd, reply[:], unix.MSG_DONTWAIT)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return firstFailure
		case err == nil:
			err = unix.Errno(-int32(binary.NativeEndian.Uint32(reply[unix.NLMSG_HDRLEN:])))
		case !errors.Is(err, unix.ENOBUFS):
			return err
		}
		if firstFailure == nil || errors.Is(firstFailure, unix.ENOBUFS) {
			firstFailure = err
		}
	}
}

// Close removes the tables.
func (c *Conn) Close() error {
	return c.socket.Close()
}

// From linux/netfilter/nfnetlink_log.h.
const (
	logConfigure     = unix.NFNL_SUBSYS_ULOG<<8 | 1
	logCommand       = 1
	logCommandBind   = 1
	logMode          = 2
	logModePacket    = 2
	logPacketPayload = 9
)

// PacketLog receives the packets that [Log] rules pass to a group.
type PacketLog struct {
	conn *netlink.Conn
}

// OpenLog asks for the first size bytes of each packet, from its IP header on.
func OpenLog(group uint16, size uint32) (*PacketLog, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	request := message(logConfigure, 0, unix.AF_UNSPEC, group, raw(logCommand, []byte{logCommandBind}),
		raw(logMode, append(binary.BigEndian.AppendUint32(nil, size), logModePacket, 0)))
	_, err = conn.Execute(netlink.Message{
		Header: netlink.Header{Type: logConfigure, Flags: netlink.Request | netlink.Acknowledge},
		Data:   request[unix.NLMSG_HDRLEN:],
	})
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &PacketLog{conn}, nil
}

// Each calls handle for every packet until the log is closed. Packets that
// come faster than it returns are lost.
func (l *PacketLog) Each(handle func(packet []byte)) {
	for {
		messages, err := l.conn.Receive()
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		for _, m := range messages {
			attributes, _ := netlink.UnmarshalAttributes(m.Data[min(headerSize, len(m.Data)):])
			for _, a := range attributes {
				if a.Type == logPacketPayload {
					handle(a.Data)
				}
			}
		}
	}
}

// Close ends [PacketLog.Each].
func (l *PacketLog) Close() error {
	return l.conn.Close()
}
