package standin

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/containerd/console"
	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/csbx/csbx/pkg/protocol"
)

// A joint makes a stand-in's descriptor, in blocking mode, and its caller's end.
type joint func(t *testing.T, input bool) (fd int, caller *os.File)

var joints = map[string]joint{
	"pipe": func(t *testing.T, input bool) (int, *os.File) {
		var ends [2]int
		check(t, unix.Pipe2(ends[:], unix.O_CLOEXEC))
		if !input {
			slices.Reverse(ends[:])
		}
		return ends[0], callersEnd(t, ends[1])
	},
	"socket": func(t *testing.T, _ bool) (int, *os.File) {
		ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		check(t, err)
		return ends[0], callersEnd(t, ends[1])
	},
	"terminal": func(t *testing.T, _ bool) (int, *os.File) {
		master, path, err := console.NewPty()
		check(t, err)
		defer master.Close()
		fd, openErr := unix.Open(path, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
		_, rawErr := term.MakeRaw(fd)
		kept, err := unix.Dup(int(master.Fd()))
		check(t, errors.Join(openErr, rawErr, err))
		return fd, callersEnd(t, kept)
	},
}

func callersEnd(t *testing.T, fd int) *os.File {
	check(t, unix.SetNonblock(fd, true))
	file := os.NewFile(uintptr(fd), "caller")
	t.Cleanup(func() { file.Close() })
	check(t, file.SetDeadline(time.Now().Add(time.Minute)))
	return file
}

// savable is a stand-in as a monitor has it, with its caller's and its guest's ends.
type savable struct {
	*StandIn
	caller   map[protocol.StreamKind]*os.File
	guest    map[protocol.StreamKind]net.Conn
	sessions [2]*yamux.Session
	// shared are descriptors that have their mode in common with those it was given.
	shared map[protocol.StreamKind]int
}

func newSavable(t *testing.T, join joint, backlog Backlog, restored chan struct{}) savable {
	r := savable{caller: map[protocol.StreamKind]*os.File{}, guest: map[protocol.StreamKind]net.Conn{}, shared: map[protocol.StreamKind]int{}}
	ends := map[protocol.StreamKind]*endpoint{}
	for _, kind := range stdioKinds {
		fd, caller := join(t, kind == protocol.StreamStdin)
		shared, err := unix.Dup(fd)
		check(t, err)
		t.Cleanup(func() { unix.Close(shared) })
		r.caller[kind], r.shared[kind], ends[kind] = caller, shared, newEndpoint(fd, string(kind))
	}
	endpoints = ends
	t.Cleanup(func() { endpoints = nil })
	stdio := Stdio{In: ends[protocol.StreamStdin].file, Out: ends[protocol.StreamStdout].file, Err: ends[protocol.StreamStderr].file}
	r.StandIn = New(Config{Process: "p", Terminal: true}, stdio, nil)
	signal.Stop(r.signals)
	if backlog != nil {
		r.Preload(backlog, restored)
	}
	hostPort, guestPort := net.Pipe()
	guest, guestErr := protocol.GuestSession(guestPort)
	host, hostErr := protocol.HostSession(hostPort)
	check(t, errors.Join(guestErr, hostErr))
	t.Cleanup(func() { host.Close() })
	r.sessions = [2]*yamux.Session{host, guest}
	go func() { _, _ = r.Run(host.Open) }()
	for range Kinds {
		stream, err := guest.Accept()
		check(t, err)
		header, err := protocol.Read[protocol.Header](stream)
		check(t, err)
		r.guest[header.Kind] = stream
	}
	return r
}

// save takes a monitor's steps up to the backlog.
func (r savable) save(t *testing.T) Backlog {
	r.Suspend()
	for i, session := range r.sessions {
		// A new stream arrives after all that its side has sent.
		_, openErr := session.Open()
		_, acceptErr := r.sessions[1-i].Accept()
		check(t, errors.Join(openErr, acceptErr))
	}
	check(t, r.sessions[0].Close())
	backlog, _, err := r.Hold()
	check(t, err)
	return backlog
}

// ends returns the writer and the reader of a kind of stdio.
func (r savable) ends(kind protocol.StreamKind) (io.Writer, io.Reader) {
	if kind == protocol.StreamStdin {
		return r.caller[kind], r.guest[kind]
	}
	return r.guest[kind], r.caller[kind]
}

// available reads what a descriptor holds.
func available(t *testing.T, fd int) (all []byte) {
	for chunk := make([]byte, chunkSize); ; {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if check(t, err); ready == 0 {
			return all
		}
		n, err := unix.Read(fd, chunk)
		if check(t, err); n == 0 {
			return all
		}
		all = append(all, chunk[:n]...)
	}
}

func random(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func TestEachByteHasPassedOrIsInTheBacklog(t *testing.T) {
	for name, join := range joints {
		t.Run(name, func(t *testing.T) {
			r := newSavable(t, join, nil, nil)
			data, sent := random(4<<20), sync.Map{}
			// Nobody reads, so each writer stops when every buffer on its way is full.
			var writers sync.WaitGroup
			for _, kind := range stdioKinds {
				writers.Go(func() {
					to, _ := r.ends(kind)
					_ = to.(interface{ SetWriteDeadline(time.Time) error }).SetWriteDeadline(time.Now().Add(300 * time.Millisecond))
					n, _ := to.Write(data)
					sent.Store(kind, data[:n])
				})
			}
			writers.Wait()
			backlog := r.save(t)

			for _, kind := range stdioKinds {
				var got []byte
				if kind == protocol.StreamStdin {
					arrived := protocol.NewLastingStream(r.guest[kind])
					arrived.Suspend()
					got = slices.Concat(arrived.Unread(), backlog[kind], available(t, r.shared[kind]))
				} else {
					got = slices.Concat(available(t, int(r.caller[kind].Fd())), backlog[kind])
				}
				if want, _ := sent.Load(kind); !bytes.Equal(got, want.([]byte)) {
					t.Errorf("%s: %d of %d bytes are found, %d of them in the backlog", kind, len(got), len(want.([]byte)), len(backlog[kind]))
				}
				if mode, err := unix.FcntlInt(uintptr(r.shared[kind]), unix.F_GETFL, 0); err != nil || mode&unix.O_NONBLOCK != 0 {
					t.Errorf("the caller's %s is no longer in blocking mode: %v", kind, err)
				}
			}
		})
	}
}

func TestABacklogComesFirstAndCanBeSavedAgain(t *testing.T) {
	backlog, restored := Backlog{}, make(chan struct{})
	for _, kind := range stdioKinds {
		backlog[kind] = random(600 << 10)
	}
	r := newSavable(t, joints["pipe"], backlog, restored)
	if early := available(t, int(r.caller[protocol.StreamStdout].Fd())); len(early) > 0 {
		t.Errorf("%d bytes came before the restore was done", len(early))
	}
	close(restored)
	expect := func(kind protocol.StreamKind, want []byte) {
		_, from := r.ends(kind)
		got := make([]byte, len(want))
		if _, err := io.ReadFull(from, got); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%s has other bytes: %v", kind, err)
		}
	}
	for _, kind := range stdioKinds {
		to, _ := r.ends(kind)
		_, err := io.WriteString(to, "later")
		check(t, err)
		if kind != protocol.StreamStderr {
			expect(kind, slices.Concat(backlog[kind], []byte("later")))
		}
	}
	expect(protocol.StreamStderr, backlog[protocol.StreamStderr][:1])
	again := r.save(t)
	got := slices.Concat(available(t, int(r.caller[protocol.StreamStderr].Fd())), again[protocol.StreamStderr])
	if want := slices.Concat(backlog[protocol.StreamStderr][1:], []byte("later")); len(again) != 1 || !bytes.Equal(got, want) {
		t.Errorf("%d of %d bytes are found, and %d streams have a backlog", len(got), len(want), len(again))
	}
}
