package kube

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protowire"
)

const (
	maxReply = 16 << 20
	// A gRPC message follows one byte of flags and four of length.
	frameHeader       = 5
	grpcUnimplemented = "12"
)

// CRI is the path of containerd's socket.
type CRI string

// Config is what the running containerd has loaded, as `crictl info` shows it.
type Config struct {
	RootDir string
	// Handlers maps each runtime handler to its runtime_path, which may be empty.
	Handlers map[string]string
}

// Config asks for containerd's configuration. The list of handlers that CRI
// itself defines lacks their paths, and containerd 1.7 leaves it empty.
func (c CRI) Config(ctx context.Context) (Config, error) {
	const verbose, info, key, value = 1, 2, 1, 2
	reply, err := c.call(ctx, "Status", protowire.AppendVarint(protowire.AppendTag(nil, verbose, protowire.VarintType), 1))
	if err != nil {
		return Config{}, err
	}
	for _, entry := range fields(reply, info) {
		if string(slices.Concat(fields(entry, key)...)) != "config" {
			continue
		}
		var loaded struct {
			ContainerdRootDir string
			Containerd        struct {
				Runtimes map[string]struct{ RuntimePath string }
			}
		}
		err := json.Unmarshal(slices.Concat(fields(entry, value)...), &loaded)
		config := Config{RootDir: loaded.ContainerdRootDir, Handlers: map[string]string{}}
		for name, runtime := range loaded.Containerd.Runtimes {
			config.Handlers[name] = runtime.RuntimePath
		}
		return config, err
	}
	return Config{}, fmt.Errorf("%s does not tell its configuration", c)
}

// HasPod tells whether a pod runs there.
func (c CRI) HasPod(ctx context.Context, uid string) (bool, error) {
	const filter, labelSelector, key, value, items = 1, 3, 1, 2, 1
	label := slices.Concat(field(key, []byte("io.kubernetes.pod.uid")), field(value, []byte(uid)))
	reply, err := c.call(ctx, "ListPodSandbox", field(filter, field(labelSelector, label)))
	return len(fields(reply, items)) > 0, err
}

// PID returns that of the process that listens on the socket.
func (c CRI) PID() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: string(c)}); err != nil {
		return 0, fmt.Errorf("connect to %s: %w", c, err)
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, os.NewSyscallError("getsockopt", err)
	}
	return int(peer.Pid), nil
}

func (c CRI) call(ctx context.Context, method string, message []byte) ([]byte, error) {
	transport := &http.Transport{Protocols: new(http.Protocols), DisableKeepAlives: true}
	transport.Protocols.SetUnencryptedHTTP2(true)
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", string(c))
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://localhost/runtime.v1.RuntimeService/"+method, bytes.NewReader(frame))
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxReply))
	// A failure with no reply comes as a header.
	result := func(name string) string { return response.Header.Get(name) + response.Trailer.Get(name) }
	switch status := result("Grpc-Status"); {
	case err != nil:
		return nil, err
	case status == grpcUnimplemented:
		return nil, fmt.Errorf("%s %w the request, since its CRI plugin is off or has failed", c, ErrRefused)
	case status != "0" || len(reply) < frameHeader:
		return nil, errors.New(string(c) + " answered: " + result("Grpc-Message"))
	}
	return reply[frameHeader:], nil
}

// field encodes a string or a nested message.
func field(number protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), value)
}

// fields returns the strings or nested messages that have a number.
func fields(message []byte, number protowire.Number) (values [][]byte) {
	for {
		found, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return values
		}
		if found == number && kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(message)
			value, _ := protowire.ConsumeBytes(message[tag:])
			values = append(values, value)
		}
		message = message[size:]
	}
}
