package main

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share/control"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

const export = 7

// peers are the other ends of a running relay: agent, host and one mount's kernel.
type peers struct {
	*testing.T
	agent, host, kernel int
	in                  fileshare.Decoder
	unique              uint64
	thread              uint32
}

func (p *peers) check(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

func (p *peers) pair(kind int) (ours, theirs int) {
	fds, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0)
	p.check(errors.Join(err, unix.SetsockoptTimeval(fds[0], unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 60})))
	return fds[0], fds[1]
}

// connect gives the relay one end of a pair, and returns the other.
func (p *peers) connect(op control.Op, kind int) int {
	ours, theirs := p.pair(kind)
	p.check(errors.Join(control.Send(p.agent, control.Message{Op: op, Export: export}, theirs), unix.Close(theirs)))
	return ours
}

func start(t *testing.T) *peers {
	p := &peers{T: t}
	agent, theirs := p.pair(unix.SOCK_SEQPACKET)
	ended := make(chan error)
	go func() { ended <- newRelay(theirs).run() }()
	t.Cleanup(func() {
		if p.check(unix.Close(agent)); !errors.Is(<-ended, io.EOF) {
			t.Error("the relay did not end with the agent")
		}
	})
	p.agent = agent
	p.host, p.kernel = p.connect(control.Attach, unix.SOCK_STREAM), p.connect(control.Mount, unix.SOCK_SEQPACKET)
	return p
}

func (p *peers) read(fd int, into []byte) []byte {
	p.Helper()
	n, err := unix.Read(fd, into)
	if errors.Is(err, unix.EINTR) {
		return p.read(fd, into)
	}
	p.check(err)
	return into[:n]
}

func (p *peers) request(op fuse.Opcode, node uint64, body []byte) []byte {
	p.unique++
	message := append(fuse.Append(nil, fuse.InHeader{Len: uint32(40 + len(body)), Opcode: op, Node: node, Unique: p.unique, PID: p.thread}), body...)
	_, err := unix.Write(p.kernel, message)
	p.check(err)
	return message
}

func (p *peers) fromHost(kind fileshare.Kind, payload []byte) {
	_, err := unix.Write(p.host, fileshare.Frame{Kind: kind, Export: export, Payload: payload}.Append(nil))
	p.check(err)
}

// atHost returns the payload of the next frame, which must be of that kind.
func (p *peers) atHost(want fileshare.Kind) []byte {
	p.Helper()
	for {
		frame, ok, err := p.in.Next()
		if p.check(err); ok && frame.Kind != want {
			p.Fatalf("after request %d, the host got a frame of kind %d, want %d", p.unique, frame.Kind, want)
		} else if ok {
			return bytes.Clone(frame.Payload)
		}
		p.in.Filled(len(p.read(p.host, p.in.Space())))
	}
}

func (p *peers) atAgent(want control.Message) {
	p.Helper()
	if got, _, err := control.Receive(p.agent); got != want {
		p.Fatalf("the agent got %+v, %v; want %+v", got, err, want)
	}
}

// call has the agent ask for a barrier, which the host echoes.
func (p *peers) call(op control.Op, kind fileshare.Kind) {
	p.Helper()
	p.check(control.Send(p.agent, control.Message{Op: op}))
	p.fromHost(kind, p.atHost(kind))
}

func TestWhatTheRelayAnswersItself(t *testing.T) {
	const plain, system, answered, forwarded = 5, fileshare.SystemNode | 6, fileshare.KindAnswered, fileshare.KindMessage
	open := func(flags uint32) []byte { return fuse.Append(nil, fuse.OpenIn{Flags: flags}) }
	release := func(flags uint32) []byte { return fuse.Append(nil, fuse.ReleaseIn{Flags: flags}) }
	p := start(t)
	for _, c := range []struct {
		op   fuse.Opcode
		node uint64
		body []byte
		want fileshare.Kind
	}{
		{fuse.OpOpen, plain, open(unix.O_RDONLY), forwarded},
		{fuse.OpOpen, system, open(unix.O_RDONLY), answered},
		{fuse.OpOpen, system, open(unix.O_RDWR), forwarded},
		{fuse.OpOpen, system, open(unix.O_TRUNC), forwarded},
		{fuse.OpReleasedir, plain, release(0), answered},
		{fuse.OpFlush, plain, release(0), answered},
		{fuse.OpRelease, plain, release(unix.O_RDONLY), answered},
		{fuse.OpRelease, plain, release(unix.O_WRONLY), answered},
		{fuse.OpSetlk, plain, nil, forwarded},
		{fuse.OpFlush, plain, release(0), forwarded},
		{fuse.OpRelease, plain, release(unix.O_RDONLY), forwarded},
	} {
		if sent := p.request(c.op, c.node, c.body); !bytes.Equal(p.atHost(c.want), sent) {
			t.Errorf("request %d was changed", p.unique)
		}
		if c.want == answered {
			reply := p.read(p.kernel, make([]byte, 64))
			header, body, _ := fuse.Cut[fuse.OutHeader](reply)
			opened, isOpen, _ := fuse.Cut[fuse.OpenOut](body)
			if header != (fuse.OutHeader{Len: uint32(len(reply)), Unique: p.unique}) || isOpen != nil && opened.Handle != fileshare.RelayHandle|p.unique {
				t.Errorf("request %d got %+v, %+v", p.unique, header, opened)
			}
		}
	}
	p.fromHost(fileshare.KindSystemChanged, nil)
	p.call(control.Sync, fileshare.KindSync)
	p.atAgent(control.Message{Op: control.Sync})
	p.request(fuse.OpOpen, system, open(unix.O_RDONLY))
	p.atHost(forwarded)
}

func TestOrderedFramesKeepTheirOrder(t *testing.T) {
	p := start(t)
	p.request(fuse.OpGetattr, 1, nil)
	p.atHost(fileshare.KindMessage)
	order := []uint64{0, 0, 9, 0, 8} // Zero is the number of a notification.
	for _, unique := range order {
		p.fromHost(fileshare.KindOrdered, fuse.Append(nil, fuse.OutHeader{Unique: unique}))
	}
	p.fromHost(fileshare.KindPrune, nil)
	p.call(control.Sync, fileshare.KindSync)
	p.atAgent(control.Message{Op: control.Prune, Export: export})
	p.atAgent(control.Message{Op: control.Sync})
	p.check(unix.SetNonblock(p.kernel, true)) // After the sync all must be there.
	var got []uint64
	for range order {
		header, _, _ := fuse.Cut[fuse.OutHeader](p.read(p.kernel, make([]byte, 64)))
		got = append(got, header.Unique)
	}
	if !slices.Equal(got, order) {
		t.Errorf("got %v, want %v", got, order)
	}
}

func TestRequestsWaitForAStallAndForTheNextStream(t *testing.T) {
	p := start(t)
	p.request(fuse.OpGetattr, 1, nil)
	p.atHost(fileshare.KindMessage)
	p.fromHost(fileshare.KindStalled, nil)
	p.fromHost(fileshare.KindChanged, nil)
	p.atAgent(control.Message{Op: control.Changed, Export: export})

	sent := p.request(fuse.OpWrite, 1, fuse.Append(nil, fuse.IOIn{IOFlags: fuse.WriteCache}))
	p.check(control.Send(p.agent, control.Message{Op: control.Detach}))
	token := p.atHost(fileshare.KindDetach)
	p.fromHost(fileshare.KindResumed, nil)
	p.fromHost(fileshare.KindDetach, token)
	p.atAgent(control.Message{Op: control.Detach})
	if rest := p.read(p.host, make([]byte, 1)); len(rest) > 0 || p.in.Partial() {
		t.Error("something followed the last frame")
	}

	p.host = p.connect(control.Attach, unix.SOCK_STREAM)
	if !bytes.Equal(p.atHost(fileshare.KindMessage), sent) {
		t.Error("the request was changed")
	}
	p.call(control.Flush, fileshare.KindFlush)
	p.atAgent(control.Message{Op: control.Flush, Value: 1})
}
