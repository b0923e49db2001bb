package shim

import (
	"context"
	"encoding/json"
	"fmt"
	"io"

	"github.com/containerd/containerd/api/types"
	runc "github.com/containerd/go-runc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// featuresType is the name under which containerd decodes OCI features from JSON.
const featuresType = "types.containerd.io/opencontainers/runtime-spec/1/features/Features"

// writeInfo describes the runtime to a daemon. CRI offers recursive read-only
// mounts and user namespaces only if the description lists them.
func writeInfo(ctx context.Context, name name, w io.Writer) error {
	command, err := findRuntime()
	if err != nil {
		return err
	}
	cli := runc.Runc{Command: command}
	features, err := cli.Features(ctx)
	if err != nil {
		return fmt.Errorf("ask %s for its features: %w", command, err)
	}
	encoded, err := json.Marshal(features)
	if err != nil {
		return err
	}
	info, err := proto.Marshal(&types.RuntimeInfo{
		Name:     name.runtimeType(),
		Features: &anypb.Any{TypeUrl: featuresType, Value: encoded},
	})
	if err != nil {
		return err
	}
	_, err = w.Write(info)
	return err
}
