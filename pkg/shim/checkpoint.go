package shim

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/errdefs"
	"github.com/containerd/containerd/namespaces"
	"github.com/containerd/containerd/pkg/process"
	"google.golang.org/protobuf/proto"
)

// createFrom creates the first process, from the request's checkpoint if it has
// one. The stock shim restores only at Start, and so has no pid to give at
// Create, which is when Docker makes the container's network.
func createFrom(ctx context.Context, init *process.Init, r *taskapi.CreateTaskRequest) error {
	if client := init.Runtime(); r.Checkpoint != "" {
		namespace, _ := namespaces.Namespace(ctx) // Create has required it.
		if err := useOwnCgroup(r.Bundle, namespace, r.ID); err != nil {
			return fmt.Errorf("give the restored container a cgroup of its own: %w", err)
		}
		flags := client.ExtraArgs
		defer func() { client.ExtraArgs = flags }()
		client.ExtraArgs = slices.Concat(flags, []string{"--create-from", r.Checkpoint})
	}
	streams := init.Stdio()
	return init.Create(ctx, &process.CreateConfig{
		ID: r.ID, Bundle: r.Bundle, Terminal: r.Terminal, Stdin: r.Stdin, Stdout: streams.Stdout, Stderr: streams.Stderr,
	})
}

// useOwnCgroup changes a spec that names containerd's default cgroup for another id. ctr
// restores the saved container's spec as it was, and no two containers can share a cgroup.
func useOwnCgroup(bundle, namespace, id string) error {
	s, err := readSpec(bundle)
	own := path.Join("/", namespace, id)
	if err != nil || s.Linux.CgroupsPath == own || path.Dir(s.Linux.CgroupsPath) != path.Dir(own) {
		return err
	}
	// All else stays as it is, even what this csbx does not know.
	var config, linux map[string]json.RawMessage
	file := filepath.Join(bundle, "config.json")
	text, err := os.ReadFile(file)
	if err := cmp.Or(err, json.Unmarshal(text, &config), json.Unmarshal(config["linux"], &linux)); err != nil {
		return err
	}
	// None of these can fail: it was JSON before.
	linux["cgroupsPath"], _ = json.Marshal(own)
	config["linux"], _ = json.Marshal(linux)
	text, _ = json.Marshal(config)
	return os.WriteFile(file, text, 0o600)
}

// checkpoint saves the container. If that ends it, its exit follows as any does.
func (c *container) checkpoint(ctx context.Context, r *taskapi.CheckpointTaskRequest) error {
	var opts runcoptions.CheckpointOptions
	if err := proto.Unmarshal(r.Options.GetValue(), &opts); err != nil {
		return fmt.Errorf("read the checkpoint's options (%w): %w", err, errdefs.ErrInvalidArgument)
	}
	args := []string{"checkpoint", "--image-path", r.Path, "--leave-running=" + strconv.FormatBool(!opts.Exit), "--manage-cgroups-mode", opts.CgroupsMode}
	for _, kind := range opts.EmptyNamespaces {
		args = append(args, "--empty-ns", kind)
	}
	c.transition.Lock()
	defer c.transition.Unlock()
	save := func() error { return c.runtime.run(ctx, io.Discard, append(args, c.id)...) }
	var err error
	if opts.Exit {
		err = withOutputRead(ctx, c.init.Stdio(), stallPatience, save) // The lock holds the exit back.
	} else {
		err = save()
	}
	if err != nil {
		return err
	}
	c.events.send(&events.TaskCheckpointed{ContainerID: c.id, Checkpoint: r.Path})
	return nil
}
