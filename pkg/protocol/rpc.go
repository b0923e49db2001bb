package protocol

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// Service is the ttrpc name of the agent.
const Service = "csbx.Agent"

// ErrNoAnswer is in the error of a call that the guest did not answer at all.
var ErrNoAnswer = errors.New("the guest did not answer")

// Method is a call to the agent. Most of what crosses is OCI's own JSON, so
// the bodies are JSON too, and no generated code mirrors the specification.
type Method[Request, Response any] string

// Call makes the call on a fresh [StreamRPC], waits for its answer, and closes
// the stream.
func (m Method[Request, Response]) Call(ctx context.Context, stream net.Conn, request Request) (Response, error) {
	var response Response
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	// ttrpc does not watch the context while it sends.
	defer context.AfterFunc(ctx, func() { _ = stream.SetDeadline(time.Now()) })()
	client := ttrpc.NewClient(&oneAnswer{Conn: stream, over: ctx.Done(), abort: abort})
	defer client.Close()

	body, err := json.Marshal(request)
	if err != nil {
		return response, err
	}
	var reply wrapperspb.BytesValue
	if err := client.Call(ctx, Service, string(m), wrapperspb.Bytes(body), &reply); err != nil {
		if answer, ok := status.FromError(err); ok && ctx.Err() == nil {
			return response, m.refusal(answer)
		}
		return response, fmt.Errorf("%w %s: %w", ErrNoAnswer, string(m), cmp.Or(context.Cause(ctx), err))
	}
	if err := unmarshal(reply.GetValue(), &response); err != nil {
		return response, fmt.Errorf("the guest's answer to %s is malformed: %w", string(m), err)
	}
	return response, nil
}

// refusal returns the error that an agent answered with.
func (m Method[Request, Response]) refusal(answer *status.Status) error {
	if answer.Code() == codes.Unimplemented {
		// This is ttrpc's own answer, and so that of an agent of any age.
		return errLacks("the method " + string(m))
	}
	var code wrapperspb.StringValue
	if details := answer.Proto().GetDetails(); len(details) > 0 {
		_ = details[0].UnmarshalTo(&code) // Anything else is no code.
	}
	return Error{Code: Code(code.GetValue()), Message: Printable(cmp.Or(answer.Message(), "the guest gave no reason"), maxErrorLength)}
}

// withCode returns the status that carries err and its code.
func withCode(err error) error {
	failure := ErrorOf(err)
	// ttrpc cannot send a message that is not UTF-8, as a file's name may not be.
	message := strings.ToValidUTF8(failure.Message, "?")
	answer, err := status.New(codes.Unknown, message).WithDetails(wrapperspb.String(string(failure.Code)))
	if err != nil {
		return err
	}
	return answer.Err()
}

// decode refuses a request with a field that this build does not know, since
// the field may be a restriction. Hello is the exception: its answer is how a
// host of any version learns that the two do not match.
func (m Method[Request, Response]) decode(body []byte) (Request, error) {
	var request Request
	strict := json.NewDecoder(bytes.NewReader(body))
	if string(m) != string(Hello) {
		strict.DisallowUnknownFields()
	}
	err := strict.Decode(&request)
	if err != nil && json.Unmarshal(body, &request) == nil {
		err = errLacks(fmt.Sprintf("a part of %s (%v)", string(m), err))
	}
	return request, err
}

// Handle adds the method to a service's table, answered by handler.
func (m Method[Request, Response]) Handle(table map[string]ttrpc.Method, handler func(context.Context, Request) (Response, error)) {
	table[string(m)] = func(ctx context.Context, decode func(any) error) (any, error) {
		var call wrapperspb.BytesValue
		if err := decode(&call); err != nil {
			return nil, err
		}
		request, err := m.decode(call.GetValue())
		if err != nil {
			return nil, withCode(err)
		}
		response, err := handler(ctx, request)
		if err != nil {
			return nil, withCode(err)
		}
		body, err := json.Marshal(response)
		return wrapperspb.Bytes(body), err
	}
}

// Empty is the body of a request or response that says nothing.
type Empty struct{}
