package protocol

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/containerd/ttrpc"
	"github.com/sirupsen/logrus/hooks/test"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

func TestCallsReachTheirHandler(t *testing.T) {
	table := map[string]ttrpc.Method{}
	Hello.Handle(table, func(_ context.Context, request HelloRequest) (HelloResponse, error) {
		if request.Version == 0 {
			return HelloResponse{}, errors.New("two\nlines")
		}
		return HelloResponse{Version: request.Version + 1}, nil
	})
	dial := serve(t, table)
	if got, err := Hello.Call(t.Context(), dial(), HelloRequest{Version: 4}); got.Version != 5 || err != nil {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := Hello.Call(t.Context(), dial(), HelloRequest{}); err == nil || err.Error() != `two\nlines` {
		t.Errorf("got %q", err)
	}
}

func answerFrame(call uint32, response *ttrpc.Response) []byte {
	body, _ := proto.Marshal(response)
	header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(len(body))), call)
	return append(append(header, 2, 0), body...)
}

func answerOf(body string) *ttrpc.Response {
	payload, _ := proto.Marshal(wrapperspb.Bytes([]byte(body)))
	return &ttrpc.Response{Payload: payload}
}

// callAgainst makes a call to a guest that sends wire and hangs up.
func callAgainst(ctx context.Context, wire []byte) (StatsResponse, error) {
	host, guest := net.Pipe()
	go func() {
		defer guest.Close()
		_, _ = guest.Read(make([]byte, 4096))
		_, _ = guest.Write(wire)
	}()
	return Stats.Call(ctx, host, "c")
}

func TestBadAnswersFailTheCallAndLogNothing(t *testing.T) {
	log := test.NewGlobal()
	for want, wire := range map[string][]byte{
		"the stream was closed": nil,
		"unexpected EOF":        answerFrame(1, answerOf("{}"))[:12],
		"other than an answer":  bytes.Repeat(answerFrame(7, answerOf("{}")), 100),
		"over the limit":        answerFrame(1, answerOf("{}"+strings.Repeat(" ", MaxAnswerSize))),
		"is malformed":          answerFrame(1, answerOf(`{"cgroup":5}`)),
		"gave no reason":        answerFrame(1, &ttrpc.Response{Status: status.New(codes.Unknown, "").Proto()}),
		"xxx...":                answerFrame(1, &ttrpc.Response{Status: status.New(codes.Unknown, strings.Repeat("x", 1<<16)).Proto()}),
	} {
		if _, err := callAgainst(t.Context(), wire); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %.200v, want %q", err, want)
		}
	}
	if _, err := callAgainst(t.Context(), bytes.Repeat(answerFrame(1, answerOf("{}")), 100)); err != nil {
		t.Errorf("an answer with more behind it: %v", err)
	}
	if lines := len(log.AllEntries()); lines > 0 {
		t.Errorf("the guest put %d lines in the log", lines)
	}
}

func TestACallEndsWithItsContext(t *testing.T) {
	for name, read := range map[string]int64{"while it sends": 1, "while it waits": 1 << 20} {
		host, guest := net.Pipe()
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			_, _ = io.LimitReader(guest, read).Read(make([]byte, 4096))
			cancel()
		}()
		if _, err := Stats.Call(ctx, host, "c"); !errors.Is(err, context.Canceled) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// FuzzAnswer gives a call raw bytes, and then the same as its answer's body.
func FuzzAnswer(f *testing.F) {
	const stats = `{"cgroup":{"memory_stats":{"stats":{"anon":1}},"pids_stats":{"current":2}}}`
	f.Add([]byte(stats))
	f.Add(answerFrame(1, answerOf(stats)))
	f.Add(answerFrame(1, &ttrpc.Response{Status: status.New(codes.Unknown, "no\n").Proto()}))
	f.Fuzz(func(t *testing.T, input []byte) {
		for _, wire := range [][]byte{input, answerFrame(1, answerOf(string(input)))} {
			_, err := callAgainst(t.Context(), wire)
			if err == nil {
				continue
			}
			// In some builds, protobuf's own words have a no-break space.
			if text := strings.Replace(err.Error(), "proto:\u00a0", "proto: ", 1); !isPrintable(text) || len(text) > 5*maxErrorLength {
				t.Errorf("the error %.200q is not safe to print", err)
			}
		}
	})
}
