package protocol

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/ttrpc"
)

// serve returns a function that opens a stream to an agent with these methods.
func serve(t *testing.T, table map[string]ttrpc.Method) func() net.Conn {
	server, serverErr := ttrpc.NewServer()
	listener, listenErr := net.Listen("unix", filepath.Join(t.TempDir(), "a"))
	check(t, serverErr, listenErr)
	t.Cleanup(func() { server.Close() })
	server.RegisterService(Service, &ttrpc.ServiceDesc{Methods: table})
	go func() { _ = server.Serve(t.Context(), listener) }()
	return func() net.Conn {
		conn, err := net.Dial("unix", listener.Addr().String())
		check(t, err)
		return conn
	}
}

func TestErrorsCrossByCodeAndNotByText(t *testing.T) {
	const fail, echo Method[int, Empty] = "Fail", "Echo"
	table := map[string]ttrpc.Method{}
	fail.Handle(table, func(_ context.Context, i int) (Empty, error) {
		return Empty{}, fmt.Errorf("open \xff: %w", errorCodes[i].err)
	})
	echo.Handle(table, func(_ context.Context, i int) (Empty, error) { return Empty{}, errors.New(errorCodes[i].err.Error()) })
	dial := serve(t, table)
	for i, sent := range errorCodes {
		_, err := fail.Call(t.Context(), dial(), i)
		for _, other := range errorCodes {
			if errors.Is(err, other.err) != (other.code == sent.code) {
				t.Errorf("sent %s, and %v is wrong about being %s", sent.code, err, other.code)
			}
		}
		if _, err := echo.Call(t.Context(), dial(), i); errors.Is(err, sent.err) || err.Error() != sent.err.Error() {
			t.Errorf("the text of %s alone gave %#v", sent.code, err)
		}
	}
}

func TestWhatTheAgentDoesNotKnowIsRefusedByName(t *testing.T) {
	table := map[string]ttrpc.Method{}
	Exec.Handle(table, func(context.Context, ExecRequest) (Warnings, error) { return Warnings{}, nil })
	Hello.Handle(table, func(context.Context, HelloRequest) (HelloResponse, error) { return HelloResponse{}, nil })
	dial := serve(t, table)
	for _, c := range []struct {
		method, body string
		// lacks is in the refusal, if there is one.
		lacks     string
		malformed bool
	}{
		{method: "Exec", body: `{"container":"c"}`},
		{method: "Exec", body: `{"container":"c","cpuTime":1}`, lacks: "cpuTime"},
		{method: "Exec", body: `{"process":{"landlock":{}}}`, lacks: "landlock"},
		{method: "Exec", body: `{"container":5}`, malformed: true},
		{method: "Checkpoint", body: `{}`, lacks: "Checkpoint"},
		{method: "Hello", body: `{"version":99,"later":true}`},
	} {
		_, err := Method[json.RawMessage, Empty](c.method).Call(t.Context(), dial(), json.RawMessage(c.body))
		if errors.Is(err, ErrUnsupported) != (c.lacks != "") || (err != nil) != (c.lacks != "" || c.malformed) ||
			!strings.Contains(fmt.Sprint(err), c.lacks) {
			t.Errorf("%s %s: got %v", c.method, c.body, err)
		}
	}
}

func TestWarningsAreBoundedAndInert(t *testing.T) {
	sent, _ := json.Marshal(Warnings{Lines: slices.Repeat([]string{"\x1b[2J\n" + strings.Repeat("x", 5000)}, 100)})
	var got Warnings
	if err := json.Unmarshal(sent, &got); err != nil || len(got.Lines) != MaxWarnings {
		t.Fatalf("got %d lines, %v", len(got.Lines), err)
	}
	if line := got.Lines[0]; !isPrintable(line) || len(line) > 2*MaxWarningLength {
		t.Errorf("got %.100q, of %d bytes", line, len(line))
	}
}
