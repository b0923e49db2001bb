package standin

import (
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

// guest is the other end of a stand-in's streams.
type guest struct {
	t                              *testing.T
	process, stdin, stdout, stderr net.Conn
}

// exit ends the outputs and sends a status, with a claim of what stdout carried.
func (g guest) exit(status int, stdout int64) {
	g.stdout.Close()
	g.stderr.Close()
	check(g.t, protocol.Write(g.process, protocol.Notice{
		Exit: &protocol.Exit{Status: status}, Sent: map[protocol.StreamKind]int64{protocol.StreamStdout: stdout},
	}))
}

func (g guest) print(text string) {
	_, err := io.WriteString(g.stdout, text)
	check(g.t, err)
}

func (g guest) expect(want protocol.Command) {
	if got, err := protocol.Read[protocol.Command](g.process); got != want || err != nil {
		g.t.Errorf("got the command %+v, %v; want %+v", got, err, want)
	}
}

var check = unit.Check

func tempFile(t *testing.T, content string) *os.File {
	path := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(path, []byte(content), 0o600))
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	check(t, err)
	t.Cleanup(func() { file.Close() })
	return file
}

func contentOf(t *testing.T, file *os.File) string {
	content, err := os.ReadFile(file.Name())
	check(t, err)
	return string(content)
}

// standInFor runs a stand-in against a guest, and returns its status and stderr.
func standInFor(t *testing.T, stdout *os.File, play func(guest)) (int, string) {
	stdio := Stdio{In: tempFile(t, "input"), Out: stdout, Err: tempFile(t, "")}
	s := New(Config{Process: "p"}, stdio, nil)
	defer signal.Stop(s.signals)
	streams, status := make(chan net.Conn), make(chan int, 1)
	go func() {
		status <- s.Conclude(s.Run(func() (net.Conn, error) {
			ours, theirs := net.Pipe()
			streams <- theirs
			return ours, nil
		}))
	}()
	g := guest{t: t}
	for i, stream := range []*net.Conn{&g.process, &g.stdin, &g.stdout, &g.stderr} {
		*stream = <-streams
		defer (*stream).Close()
		if header, err := protocol.Read[protocol.Header](*stream); header != (protocol.Header{Kind: Kinds[i], Process: "p"}) {
			t.Fatalf("got the header %v, %v", header, err)
		}
	}
	play(g)
	return <-status, contentOf(t, stdio.Err)
}

func TestBytesSignalsAndStatusCross(t *testing.T) {
	stdout := tempFile(t, "")
	status, stderr := standInFor(t, stdout, func(g guest) {
		input, err := io.ReadAll(g.stdin)
		check(t, errors.Join(err, unix.Kill(os.Getpid(), unix.SIGUSR1)))
		g.expect(protocol.Command{Signal: int(unix.SIGUSR1)})
		// The exit may overtake the output.
		check(t, protocol.Write(g.process, protocol.Notice{
			Exit: &protocol.Exit{Status: 7}, Sent: map[protocol.StreamKind]int64{protocol.StreamStdout: int64(len(input))},
		}))
		g.print(string(input))
		g.stdout.Close()
		g.stderr.Close()
	})
	if got := contentOf(t, stdout); status != 7 || got != "input" || stderr != "" {
		t.Errorf("got status %d, stdout %q, stderr %q", status, got, stderr)
	}
}

func TestNoFailureIsASuccess(t *testing.T) {
	for reason, play := range map[string]func(guest){
		"without an exit status":     func(g guest) { g.process.Close() },
		"impossible exit status 256": func(g guest) { g.exit(256, 0) },
		"impossible exit status -1":  func(g guest) { g.exit(-1, 0) },
		"over the limit":             func(g guest) { _, _ = g.process.Write([]byte("junk")) },
		"4 of the 9 bytes of stdout": func(g guest) { g.print("half"); g.exit(0, 9) },
	} {
		if status, stderr := standInFor(t, tempFile(t, ""), play); status != StatusLost || !strings.Contains(stderr, reason) {
			t.Errorf("got status %d and %q, want %q", status, stderr, reason)
		}
	}
}

func TestOutputThatCannotBeWritten(t *testing.T) {
	reader, unread, pipeErr := os.Pipe()
	full, fullErr := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	check(t, errors.Join(pipeErr, fullErr, reader.Close()))
	// The status is the process's, as under runc. Only a reader that left goes unsaid.
	for stdout, want := range map[*os.File]string{unread: "", full: "disk of the host (stdout)", reader: "pass on stdout"} {
		status, stderr := standInFor(t, stdout, func(g guest) {
			g.print("one")
			g.expect(protocol.Command{Broken: protocol.StreamStdout})
			g.print("two")
			g.exit(0, 6)
		})
		if status != 0 || !strings.Contains(stderr, want) || (stderr == "") != (want == "") {
			t.Errorf("%s: got status %d and %q, want %q", stdout.Name(), status, stderr, want)
		}
	}
}
