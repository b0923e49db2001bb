package fileserver

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol/fileshare"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// trips counts the requests for whose replies the guest waits.
type trips struct {
	mu       sync.Mutex
	byOpcode map[fuse.Opcode]int
}

// startCountedSandbox puts the counter between relay and server, which slows them.
func startCountedSandbox(t testing.TB) (*sandbox, *trips) {
	h, counter := startHost(t, ""), &trips{byOpcode: map[fuse.Opcode]int{}}
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0))(t)
	server, guest := h.stream, os.NewFile(uintptr(pair[0]), "counter")
	h.stream = os.NewFile(uintptr(pair[1]), "guest")
	go func() {
		_, _ = io.Copy(guest, server)
		_ = guest.Close()
	}()
	go func() {
		counter.relay(server, bufio.NewReader(guest))
		_ = server.Close()
	}()
	return h.startGuest(), counter
}

func (c *trips) relay(to io.Writer, from io.Reader) {
	var in fileshare.Decoder
	for {
		n, err := from.Read(in.Space())
		if err != nil {
			return
		}
		in.Filled(n)
		for f, ok, _ := in.Next(); ok; f, ok, _ = in.Next() {
			switch r, _ := fuse.Parse(f.Payload); r.Opcode {
			case fuse.OpForget, fuse.OpBatchForget, fuse.OpInterrupt, fuse.OpRelease:
			default:
				if f.Kind == fileshare.KindMessage {
					c.mu.Lock()
					c.byOpcode[r.Opcode]++
					c.mu.Unlock()
				}
			}
			if _, err := to.Write(f.Append(nil)); err != nil {
				return
			}
		}
	}
}

// during returns the round trips that f has made, in all and by opcode.
func (c *trips) during(f func()) (total int, byOpcode map[fuse.Opcode]int) {
	c.mu.Lock()
	clear(c.byOpcode)
	c.mu.Unlock()
	f()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, count := range c.byOpcode {
		total += count
	}
	return total, maps.Clone(c.byOpcode)
}

// unpack does what tar does as root, but for the mode and the close.
func unpack(t *testing.T, path string) *os.File {
	// os.OpenFile would send a request while it holds Go's poller, which the counter needs.
	f := os.NewFile(uintptr(must(unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600))(t)), path)
	must(f.WriteString("text"))(t)
	check(t, errors.Join(setTimes(f, 7), f.Chown(0, 0)))
	return f
}

// setTimes is futimens, which unlike futimes goes through no path.
func setTimes(f *os.File, seconds int64) error {
	times := [2]unix.Timespec{{Sec: seconds}, {Sec: seconds}}
	if _, _, errno := unix.Syscall6(unix.SYS_UTIMENSAT, f.Fd(), 0, uintptr(unsafe.Pointer(&times)), 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// onOneThread is for a test of forecasts, each of which is for one thread.
func onOneThread(t *testing.T) {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
}

func TestUnpackingASmallFileWaitsForFourRoundTrips(t *testing.T) {
	onOneThread(t)
	s, counter := startCountedSandbox(t)
	host := folder(t)
	check(t, os.Chown(host, 1000, 1000))
	guest, fewest := s.share(Export{Source: host}), math.MaxInt
	// A notice, such as a second expiry, ends the forecasts and costs a few more.
	for i := range 20 {
		total, _ := counter.during(func() {
			f := unpack(t, fmt.Sprint(guest, "/", i))
			check(t, errors.Join(f.Chmod(0o644), f.Close()))
		})
		st := stat(t, fmt.Sprint(host, "/", i))
		equal(t, "on the host", [3]int64{st.Size, st.Mtim.Sec, int64(st.Mode & 0o777)}, [3]int64{4, 7, 0o644})
		fewest = min(fewest, total)
	}
	equal(t, "round trips", fewest, 4)
}

func TestReadingASmallFileAsCpDoesWaitsForTwoRoundTrips(t *testing.T) {
	onOneThread(t)
	s, counter := startCountedSandbox(t)
	host := folder(t)
	for i := range 20 {
		put(t, fmt.Sprint(host, "/", i), "text")
	}
	guest, fewest := s.share(Export{Source: host}), math.MaxInt
	for i := range 20 {
		var st unix.Stat_t
		path := fmt.Sprint(guest, "/", i)
		stat(t, path)
		total, _ := counter.during(func() {
			fd := must(unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0))(t)
			must(unix.Read(fd, make([]byte, 4)))(t)
			must(unix.Flistxattr(fd, nil))(t)
			check(t, errors.Join(unix.Fstat(fd, &st), unix.Close(fd)))
		})
		equal(t, "atime", st.Atim, stat(t, fmt.Sprint(host, "/", i)).Atim)
		fewest = min(fewest, total)
	}
	equal(t, "round trips", fewest, 2)
}

func TestAChangeOfAttributesEndsTheForecastOfAReadThatItHasPassed(t *testing.T) {
	export, _ := guarded(t)
	d := startDouble(t, "", Export{Source: export})
	d.pid = 7
	file := d.lookup(root, "file")
	handle := leadingID(d.ok(fuse.OpOpen, file, encode(fuse.OpenIn{})))
	d.ok(fuse.OpRead, file, encode(fuse.IOIn{Handle: handle, Size: 4096}))
	equal(t, "the node of the reader's forecast", d.forecast.Node, file)
	d.ok(fuse.OpSetattr, file, encode(fuse.SetattrIn{Valid: fuse.SetSize}))
	equal(t, "the forecast afterwards", d.forecast, fileshare.Forecast{})
}

func TestTimesAreOnTheHostWhenTheFileIsClosed(t *testing.T) {
	onOneThread(t)
	_, host, guest := shared(t)
	for i := range rounds(50) {
		check(t, unpack(t, fmt.Sprint(guest, "/", i)).Close())
		equal(t, "mtime", stat(t, fmt.Sprint(host, "/", i)).Mtim.Sec, 7)
	}
}

func TestTimesThatWereAnsweredForSurviveACheckpoint(t *testing.T) {
	onOneThread(t)
	s, e := startSandbox(t, ""), Export{Source: folder(t), Path: "/w", Name: "w"}
	f := unpack(t, s.share(e)+"/f")
	check(t, s.moveTo(must(s.save())(t), []Export{e}))
	equal(t, "mtime", stat(t, e.Source+"/f").Mtim.Sec, 7)
	check(t, f.Close())
}

func TestACloseReportsTimesThatTheHostRefused(t *testing.T) {
	onOneThread(t)
	s := startSandbox(t, "")
	m := s.add(Export{Source: folder(t), Root: true})
	f := must(os.OpenFile(s.mount(m)+"/f", os.O_WRONLY|os.O_CREATE, 0o600))(t)
	check(t, s.client.Seal(t.Context(), m))
	wantErr(t, "futimens and close", errors.Join(setTimes(f, 7), f.Close()), unix.EROFS)
}

func TestAForecastEndsWithAChangeOnEitherSide(t *testing.T) {
	onOneThread(t)
	s, host, guest := shared(t)
	for _, side := range []string{host, guest} {
		name := fmt.Sprint("/", side == host)
		f := open(t, guest+name, os.O_RDWR|os.O_CREATE)
		equal(t, "attributes at first", must(unix.Flistxattr(int(f.Fd()), nil))(t), 0)
		check(t, unix.Setxattr(side+name, "user.a", []byte("x"), 0))
		s.sync()
		equal(t, "attributes afterwards", must(unix.Flistxattr(int(f.Fd()), nil))(t), len("user.a\x00"))
	}
}

func TestAWriteBackEndsAForecastThatItHasPassed(t *testing.T) {
	d := startDouble(t, "", Export{Source: folder(t)})
	d.pid = 7
	entry, rest, _ := fuse.Cut[fuse.EntryOut](d.ok(fuse.OpCreate, root, encode(fuse.CreateIn{Flags: unix.O_RDWR, Mode: 0o600}), cstring("f")))
	check(t, d.write(entry.Node, leadingID(rest), "x"))
	equal(t, "the node of the maker's forecast", d.forecast.Node, entry.Node)
	d.pid = 0
	check(t, d.write(entry.Node, leadingID(rest), "y"))
	equal(t, "the forecast afterwards", d.forecast, fileshare.Forecast{})
}

// The file is not open, as when another thread's close has passed the forecast.
func TestTimesThatWereAnsweredForAreSetAndPaced(t *testing.T) {
	const mayBeAhead, more = 1024, 400
	export, _ := guarded(t)
	d := startDouble(t, "", Export{Source: export, Budget: &Budget{IOPS: 1000}})
	file, start := d.lookup(root, "file"), time.Now()
	var frames []byte
	for range mayBeAhead + more {
		frame := d.frame(fuse.OpSetattr, file, encode(fuse.SetattrIn{Valid: fuse.SetMtime, Mtime: 7}))
		fileshare.PutHeader(frame, fileshare.KindAnswered, d.export)
		frames = append(frames, frame...)
	}
	must(d.stream.Write(frames))(t)
	d.ok(fuse.OpGetattr, file)
	if took := time.Since(start); took < 290*time.Millisecond {
		t.Errorf("0.4 seconds' worth took %v", took)
	}
	equal(t, "mtime", stat(t, export+"/file").Mtim.Sec, 7)
}
