package run

import (
	"errors"
	"io"
	"net"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/pkg/protocol"
)

func TestIdleConnectionsDoNotKeepARequestWaiting(t *testing.T) {
	dir := t.TempDir()
	server, err := Listen(dir, filepath.Join(dir, "runs"), &protocol.Confinement{}, &specs.Spec{})
	check(t, err)
	defer server.Close()
	go server.Serve(nil)
	var last net.Conn
	for range maxCallers + 50 {
		last, err = net.Dial("unixpacket", filepath.Join(dir, path.Base(launcher.Socket)))
		check(t, err)
		defer last.Close()
	}
	// This is answered without a cgroup.
	_ = last.SetDeadline(time.Now().Add(time.Minute))
	_, err = io.WriteString(last, "memory\x00plenty\x00a.out")
	check(t, err)
	if answer, err := io.ReadAll(last); !strings.Contains(string(answer), "plenty") {
		t.Errorf("got %q, %v", answer, err)
	}
}

func TestAWaiterThatAsksAndNeverReadsIsGivenUp(t *testing.T) {
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: filepath.Join(t.TempDir(), "s")})
	check(t, err)
	defer listener.Close()
	waiter, err := net.Dial("unixpacket", listener.Addr().String())
	check(t, err)
	defer waiter.Close()
	conn, err := listener.AcceptUnix()
	check(t, errors.Join(err, waiter.SetDeadline(time.Now().Add(time.Minute))))
	go func() {
		defer conn.Close()
		client{conn: conn}.listen(&Run{ended: true}, make(chan struct{}))
	}()
	for err == nil {
		_, err = io.WriteString(waiter, "size")
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the agent waits for it to read")
	}
}

func TestARequestOfAnyShapeIsReadOrRefused(t *testing.T) {
	for _, tc := range []struct {
		words          []string
		scratch, valid bool
	}{
		{[]string{""}, false, true},
		{[]string{"memory", "8m", "scratch", "", "a.out"}, true, true},
		{[]string{"memory", "a.out"}, false, true},
		{[]string{"memory", "max", "a.out"}, false, false},
		{[]string{"../cgroup.procs", "1", "a.out"}, false, false},
	} {
		request, scratch, err := parseRequest(tc.words)
		if (err == nil) != tc.valid || scratch != tc.scratch || !request.Contained {
			t.Errorf("%q: got %+v, %v", tc.words, request, err)
		}
	}
}
