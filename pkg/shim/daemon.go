package shim

import (
	"context"
	"net"
	"strings"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/namespaces"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/anypb"
)

// daemon is the path of the socket of the containerd that started the shim.
type daemon string

// runtimeOptions returns those that a container was created with, or nil.
func (d daemon) runtimeOptions(ctx context.Context, namespace, id string) (*anypb.Any, error) {
	conn, err := grpc.NewClient("passthrough:containerd", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", strings.TrimPrefix(string(d), "unix://"))
		}))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	answer, err := containersapi.NewContainersClient(conn).Get(namespaces.WithNamespace(ctx, namespace), &containersapi.GetContainerRequest{ID: id})
	return answer.GetContainer().GetRuntime().GetOptions(), errdefs.FromGRPC(err)
}
