package protocol

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// Service is the ttrpc name of the agent.
const Service = "csbx.Agent"

// Method is a call to the agent. Most of what crosses is OCI's own JSON, so
// the bodies are JSON too, and no generated code mirrors the specification.
type Method[Request, Response any] string

// Call makes the call and waits for its answer.
func (m Method[Request, Response]) Call(ctx context.Context, client *ttrpc.Client, request Request) (Response, error) {
	var response Response
	body, err := json.Marshal(request)
	if err != nil {
		return response, err
	}
	var reply wrapperspb.BytesValue
	if err := client.Call(ctx, Service, string(m), wrapperspb.Bytes(body), &reply); err != nil {
		if answer, ok := status.FromError(err); ok && ctx.Err() == nil {
			return response, errors.New(Printable(answer.Message(), maxErrorLength))
		}
		return response, fmt.Errorf("the guest did not answer %s: %w", string(m), err)
	}
	if err := json.Unmarshal(reply.GetValue(), &response); err != nil {
		return response, fmt.Errorf("the guest's answer to %s is malformed: %w", string(m), err)
	}
	return response, nil
}

// Handle adds the method to a service's table, answered by handler.
func (m Method[Request, Response]) Handle(table map[string]ttrpc.Method, handler func(context.Context, Request) (Response, error)) {
	table[string(m)] = func(ctx context.Context, unmarshal func(any) error) (any, error) {
		var call wrapperspb.BytesValue
		if err := unmarshal(&call); err != nil {
			return nil, err
		}
		var request Request
		if err := json.Unmarshal(call.GetValue(), &request); err != nil {
			return nil, err
		}
		response, err := handler(ctx, request)
		if err != nil {
			return nil, err
		}
		body, err := json.Marshal(response)
		return wrapperspb.Bytes(body), err
	}
}

// Empty is the body of a request or response that says nothing.
type Empty struct{}
